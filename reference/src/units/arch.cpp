// docs/matrix-units.md gives the source of each instruction, and docs/quantizers.md that of each
// converter.
#include "units/arch.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "fp8check/error.h"
#include "numerics/format_traits.h"
#include "units/arch_names.h"

namespace fp8check {
namespace {

using OperandPairs = std::vector<std::pair<Dtype, Dtype>>;

OperandPairs any_mix_of(const std::vector<Dtype>& dtypes) {
  OperandPairs pairs;
  for (const Dtype a : dtypes) {
    for (const Dtype b : dtypes) pairs.emplace_back(a, b);
  }
  return pairs;
}

Instruction integer(const std::string& name, int products) {
  return {{{Dtype::int8, Dtype::int8}}, {name, IntegerStep{products, false}, Evidence::published}};
}

Converter nvidia_cvt(Evidence evidence) {
  return {.saturates = true, .e4m3_nan = 0x7F, .e5m2_nan = 0x7F, .evidence = evidence};
}

// It allows whatever any known AMD converter does.
constexpr Converter kUnknownAmdCvt{
    .inf_in_doubt = true, .edge_in_doubt = true, .evidence = Evidence::assumed};

// Each arch lists its instructions for the same operands fastest first.
std::vector<Arch> make_archs() {
  using enum Dtype;
  using enum Evidence;
  const OperandPairs fp8 = any_mix_of({e4m3fn, e5m2});
  const OperandPairs fnuz = any_mix_of({e4m3fnuz, e5m2fnuz});
  const OperandPairs half{{f16, f16}, {bf16, bf16}};
  const OneWindow half_k16{16, 25, 23, -133};
  const OneWindow wide_k32{32, 25, 23, -133};
  const Unit expanded{"mma.sync", half_k16, measured, Expansion::adds_c_last};
  return {
      {"sm_89",
       products_of_arch("sm_89"),
       Vendor::nvidia,
       e4m3fn,
       e5m2,
       nvidia_cvt(published),
       {{fp8, {"mma.sync", OneWindow{16, 13, 13, -132}, measured}},
        {half, {"mma.sync", OneWindow{8, 24, 23, -132}, measured}},
        integer("mma.sync", 32)}},
      {"sm_90",
       products_of_arch("sm_90"),
       Vendor::nvidia,
       e4m3fn,
       e5m2,
       nvidia_cvt(measured),
       {{fp8, {"wgmma", OneWindow{32, 13, 13, -133}, measured}},
        {fp8, expanded},
        {fp8, {"widened-f16", half_k16, measured, Expansion::chained}},
        {half, {"wgmma", half_k16, measured}},
        {half, {"mma.sync", half_k16, measured}},
        integer("wgmma", 32),
        integer("mma.sync", 32)},
       &hopper_special_functions()},
      {"sm_100",
       products_of_arch("sm_100"),
       Vendor::nvidia,
       e4m3fn,
       e5m2,
       nvidia_cvt(published),
       {{fp8, {"tcgen05", wide_k32, published}, kMxScales},
        {fp8, expanded},
        {half, {"tcgen05", half_k16, published}},
        {half, {"mma.sync", half_k16, measured}},
        integer("tcgen05", 32),
        integer("mma.sync", 32)}},
      {"sm_120",
       products_of_arch("sm_120"),
       Vendor::nvidia,
       e4m3fn,
       e5m2,
       nvidia_cvt(published),
       {{fp8, {"mma.sync", wide_k32, published}, kMxScales},
        {half, {"mma.sync", half_k16, published}},
        integer("mma.sync", 32)}},
      {"gfx942",
       products_of_arch("gfx942"),
       Vendor::amd,
       e4m3fnuz,
       e5m2fnuz,
       {.inf_in_doubt = true, .edge_in_doubt = true, .e4m3_nan = 0x80, .e5m2_nan = 0x80},
       {{fnuz, {"mfma", InterleavedGroups{16, 2, true}, measured}},
        {half, {"mfma", InterleavedGroups{8, 1, false}, measured}},
        integer("mfma", 32)}},
      {"gfx950",
       products_of_arch("gfx950"),
       Vendor::amd,
       e4m3fn,
       e5m2,
       kUnknownAmdCvt,
       {{fp8, {"mfma", ExactStep{32}, assumed}, kMxScales},
        {half, {"mfma", ExactStep{16}, assumed}},
        integer("mfma", 32)}},
      {"gfx1201",
       products_of_arch("gfx1201"),
       Vendor::amd,
       e4m3fn,
       e5m2,
       {.keeps_inf = true, .inf_in_doubt = true, .e4m3_nan = 0xFF, .e5m2_nan = 0xFE},
       {{fp8, {"wmma", FlooredHalves{8, 0xFFC00A3D}, measured}},
        {half, {"wmma", FlooredHalves{4, 0xFFC00000}, measured}},
        integer("wmma", 8)}},
      {"cpu",
       {},
       Vendor::none,
       e4m3fn,
       e5m2,
       Converter{},
       {{any_mix_of(fp8_dtypes()), exact_stand_in()},
        {half, exact_stand_in()},
        integer("exact", 32)}},
  };
}

// The units that an arch with no row may have. Whatever is not known to be absent is allowed.
Names likely_units(const std::string& arch) {
  if (arch.starts_with("gfx")) return {arch.size() == 6 ? "mfma" : "wmma"};
  if (arch.size() == 5 || arch.starts_with("sm_12")) return {"mma.sync"};
  return {"tcgen05", "mma.sync"};
}

// Likewise. Block scales came with sm_100, gfx950 and gfx1250.
bool may_apply_scales(const std::string& arch) {
  if (arch.starts_with("sm_")) return arch.size() > 5;
  return arch >= (arch.size() == 6 ? "gfx950" : "gfx1250");
}

// An arch with no row. None of its arithmetic is taken from its relatives'.
Arch assumed_arch(const std::string& name) {
  using enum Dtype;
  const bool amd = name.starts_with("gfx");
  const bool fnuz = name.size() == 6 && name.starts_with("gfx94");
  Arch arch{name,
            products_of_arch(name),
            amd ? Vendor::amd : Vendor::nvidia,
            fnuz ? e4m3fnuz : e4m3fn,
            fnuz ? e5m2fnuz : e5m2,
            amd ? kUnknownAmdCvt : nvidia_cvt(Evidence::assumed),
            {}};
  for (const std::string& unit : likely_units(name)) {
    Instruction fp8{any_mix_of({arch.e4m3, arch.e5m2}), {unit, ExactStep{32}, Evidence::assumed}};
    if (may_apply_scales(name)) fp8.scales = kMxScales;
    arch.instructions.push_back(fp8);
    arch.instructions.push_back(
        {{{f16, f16}, {bf16, bf16}}, {unit, ExactStep{16}, Evidence::assumed}});
    arch.instructions.push_back(integer(unit, 32));
  }
  return arch;
}

}  // namespace

bool Instruction::takes(Dtype a, Dtype b) const {
  return std::ranges::count(operands, std::pair(a, b)) > 0;
}

std::vector<Unit> Arch::fp8_units() const { return units_for(*this, e4m3, e4m3); }

std::vector<Unit> Arch::half_units() const { return units_for(*this, Dtype::f16, Dtype::f16); }

const Unit& Arch::fp8_unit() const {
  const auto is_for_fp8 = [&](const Instruction& each) { return each.takes(e4m3, e4m3); };
  return std::ranges::find_if(instructions, is_for_fp8)->unit;
}

bool Arch::applies_scales(const Unit& unit) const {
  return std::ranges::any_of(instructions, [&](const Instruction& each) {
    return each.scales && each.takes(e4m3, e4m3) && each.unit.name == unit.name;
  });
}

const std::vector<Arch>& all_archs() {
  static const std::vector<Arch> archs = make_archs();
  return archs;
}

const Arch& find_arch(std::string_view name) {
  const auto listed = std::ranges::find(all_archs(), name, &Arch::name);
  if (listed != all_archs().end()) return *listed;
  const std::string own = arch_named(name);
  if (own != name) return find_arch(own);
  static std::mutex mutex;
  static std::map<std::string, Arch> assumed;
  const std::scoped_lock lock(mutex);
  if (!assumed.contains(own)) assumed.emplace(own, assumed_arch(own));
  return assumed.at(own);
}

std::vector<Unit> units_for(const Arch& arch, Dtype a, Dtype b) {
  std::vector<Unit> units;
  for (const Instruction& instruction : arch.instructions) {
    if (instruction.takes(a, b)) units.push_back(instruction.unit);
  }
  return units;
}

Arch with_default_unit(Arch arch, Dtype a, Dtype b, const Unit& unit) {
  const auto found = std::ranges::find_if(arch.instructions, [&](const Instruction& each) {
    return each.takes(a, b) && each.unit.name == unit.name;
  });
  if (found == arch.instructions.end()) {
    throw Error(fmt::format("{} has no matrix instruction '{}' for {} times {}", arch.name,
                            unit.name, name_of(a), name_of(b)));
  }
  found->unit = unit;
  std::rotate(arch.instructions.begin(), found, found + 1);
  return arch;
}

std::vector<std::string> unit_names() {
  static const Names names = [] {
    // The arch with the widest choice of FP8 units goes first, so that they stay fastest first.
    std::multimap<size_t, const Arch*, std::greater<>> gpus;
    for (const Arch& arch : all_archs()) {
      if (arch.vendor != Vendor::none) gpus.emplace(arch.fp8_units().size(), &arch);
    }
    Names all;
    for (const auto& [choices, arch] : gpus) {
      for (const Instruction& each : arch->instructions) {
        if (std::ranges::count(all, each.unit.name) == 0) all.push_back(each.unit.name);
      }
    }
    return all;
  }();
  return names;
}

const Unit& narrow_stand_in() {
  static const Unit unit{"13-bit", OneWindow{32, 13, 13, -133}, Evidence::assumed};
  return unit;
}

const Unit& exact_stand_in() {
  static const Unit unit{"exact", ExactStep{32}, Evidence::assumed};
  return unit;
}

}  // namespace fp8check
