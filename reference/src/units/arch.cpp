// docs/matrix-units.md gives the source of each instruction, and docs/quantizers.md that of each
// converter.
#include "units/arch.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <sstream>

#include "fp8check/error.h"
#include "numerics/format_traits.h"
#include "numerics/names.h"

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

// Each arch lists its instructions for the same operands fastest first.
std::vector<Arch> make_archs() {
  using enum Dtype;
  using enum Evidence;
  const OperandPairs fp8 = any_mix_of({e4m3fn, e5m2});
  const OperandPairs fnuz = any_mix_of({e4m3fnuz, e5m2fnuz});
  const OperandPairs half{{f16, f16}, {bf16, bf16}};
  const auto integer = [](const char* name, int products) {
    return Instruction{{{int8, int8}}, {name, IntegerStep{products, false}, published}};
  };
  const OneWindow half_k16{16, 25, 23, -133};
  const OneWindow wide_k32{32, 25, 23, -133};
  const Unit expanded{"mma.sync", half_k16, measured, Expansion::adds_c_last};
  const auto nvidia_cvt = [](Evidence evidence) {
    return Converter{.saturates = true, .e4m3_nan = 0x7F, .e5m2_nan = 0x7F, .evidence = evidence};
  };
  return {
      {"sm_89",
       {"ada", "l4", "l40", "l40s", "rtx4090"},
       Vendor::nvidia,
       e4m3fn,
       e5m2,
       nvidia_cvt(published),
       {{fp8, {"mma.sync", OneWindow{16, 13, 13, -132}, measured}},
        {half, {"mma.sync", OneWindow{8, 24, 23, -132}, measured}},
        integer("mma.sync", 32)}},
      {"sm_90",
       {"hopper", "h100", "h200", "h800", "h20", "gh200"},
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
        integer("mma.sync", 32)}},
      {"sm_100",
       {"b100", "b200", "gb200"},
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
       {"rtx5090", "rtxpro6000"},
       Vendor::nvidia,
       e4m3fn,
       e5m2,
       nvidia_cvt(published),
       {{fp8, {"mma.sync", wide_k32, published}, kMxScales},
        {half, {"mma.sync", half_k16, published}},
        integer("mma.sync", 32)}},
      {"gfx942",
       {"mi300", "mi300a", "mi300x", "mi308x", "mi325x"},
       Vendor::amd,
       e4m3fnuz,
       e5m2fnuz,
       {.inf_in_doubt = true, .edge_in_doubt = true, .e4m3_nan = 0x80, .e5m2_nan = 0x80},
       {{fnuz, {"mfma", InterleavedGroups{16, 2, true}, measured}},
        {half, {"mfma", InterleavedGroups{8, 1, false}, measured}},
        integer("mfma", 32)}},
      {"gfx950",
       {"mi350", "mi350x", "mi355", "mi355x"},
       Vendor::amd,
       e4m3fn,
       e5m2,
       {.inf_in_doubt = true, .edge_in_doubt = true, .evidence = assumed},
       {{fp8, {"mfma", ExactStep{32}, assumed}, kMxScales},
        {half, {"mfma", ExactStep{16}, assumed}},
        integer("mfma", 32)}},
      {"gfx1201",
       {"r9700", "rx9070", "rx9070xt"},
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
  static const Aliases aliases = [] {
    Aliases all;
    for (const Arch& arch : all_archs()) {
      for (const std::string& product : arch.products) all[product] = arch.name;
      if (arch.vendor != Vendor::nvidia) continue;
      const std::string number = arch.name.substr(3);
      all["sm" + number] = all["sm" + number + "a"] = all["sm_" + number + "a"] = arch.name;
    }
    return all;
  }();
  // torch reports "gfx950:sramecc+:xnack-" and "NVIDIA H100 80GB HBM3".
  std::string typed = lower_case(name.substr(0, name.find(':')));
  std::istringstream words(typed);
  for (std::string word; words >> word;) {
    if (aliases.contains(word)) typed = word;
  }
  return all_archs()[find_name("arch", typed, names_in(all_archs()), aliases)];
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
    throw Error(fmt::format("{} has no unit '{}' for {} times {}", arch.name, unit.name, name_of(a),
                            name_of(b)));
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
