// docs/matrix-units.md gives the source of each row.
#include "units/arch.h"

#include <sstream>

#include "numerics/format_traits.h"
#include "numerics/names.h"

namespace fp8check {
namespace {

std::vector<Arch> make_archs() {
  using enum Dtype;
  using enum Evidence;
  const OneWindow half_k16{16, 25, 23, -133};
  const OneWindow wide_k32{32, 25, 23, -133};
  const Unit expanded{"mma.sync", half_k16, measured, Expansion::adds_c_last};
  const auto int8_unit = [](const char* name, int products) {
    return Unit{name, IntegerStep{products, false}, published};
  };
  return {
      {"sm_89",
       {"ada", "l4", "l40", "l40s", "rtx4090"},
       e4m3fn,
       e5m2,
       {{"mma.sync", OneWindow{16, 13, 13, -132}, measured}},
       {{"mma.sync", OneWindow{8, 24, 23, -132}, measured}},
       {int8_unit("mma.sync", 32)},
       false},
      {"sm_90",
       {"hopper", "h100", "h200", "h800", "h20", "gh200"},
       e4m3fn,
       e5m2,
       {{"wgmma", OneWindow{32, 13, 13, -133}, measured},
        expanded,
        {"widened-f16", half_k16, measured, Expansion::chained}},
       {{"wgmma", half_k16, measured}, {"mma.sync", half_k16, measured}},
       {int8_unit("wgmma", 32), int8_unit("mma.sync", 32)},
       false},
      {"sm_100",
       {"b100", "b200", "gb200"},
       e4m3fn,
       e5m2,
       {{"tcgen05", wide_k32, published}, expanded},
       {{"tcgen05", half_k16, published}, {"mma.sync", half_k16, measured}},
       {int8_unit("tcgen05", 32), int8_unit("mma.sync", 32)},
       true},
      {"sm_120",
       {"rtx5090", "rtxpro6000"},
       e4m3fn,
       e5m2,
       {{"mma.sync", wide_k32, published}},
       {{"mma.sync", half_k16, published}},
       {int8_unit("mma.sync", 32)},
       true},
      {"gfx942",
       {"mi300", "mi300a", "mi300x", "mi308x", "mi325x"},
       e4m3fnuz,
       e5m2fnuz,
       {{"mfma", InterleavedGroups{16, 2, true}, measured}},
       {{"mfma", InterleavedGroups{8, 1, false}, measured}},
       {int8_unit("mfma", 32)},
       false},
      {"gfx950",
       {"mi350", "mi350x", "mi355", "mi355x"},
       e4m3fn,
       e5m2,
       {{"mfma", ExactStep{32}, assumed}},
       {{"mfma", ExactStep{16}, assumed}},
       {int8_unit("mfma", 32)},
       true},
      {"gfx1201",
       {"r9700", "rx9070", "rx9070xt"},
       e4m3fn,
       e5m2,
       {{"wmma", FlooredHalves{8, 0xFFC00A3D}, measured}},
       {{"wmma", FlooredHalves{4, 0xFFC00000}, measured}},
       {int8_unit("wmma", 8)},
       false},
      {"cpu",
       {},
       e4m3fn,
       e5m2,
       {exact_stand_in()},
       {exact_stand_in()},
       {int8_unit("exact", 32)},
       false},
  };
}

std::vector<Arch>& archs_in_use() {
  static std::vector<Arch> archs = built_in_archs();
  return archs;
}

}  // namespace

const std::vector<Arch>& built_in_archs() {
  static const std::vector<Arch> archs = make_archs();
  return archs;
}

const std::vector<Arch>& all_archs() { return archs_in_use(); }

void replace_arch(const Arch& changed) {
  archs_in_use()[find_name("arch", changed.name, names_in(all_archs()))] = changed;
}

const Arch& find_arch(std::string_view name) {
  static const Aliases aliases = [] {
    Aliases all;
    for (const Arch& arch : all_archs()) {
      for (const std::string& product : arch.products) all[product] = arch.name;
      if (!arch.name.starts_with("sm_")) continue;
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
  const auto native = [&](Dtype dtype) {
    return arch.name == "cpu" ? is_fp8(dtype) : dtype == arch.e4m3 || dtype == arch.e5m2;
  };
  if (native(a) && native(b)) return arch.fp8;
  if (a == b && (a == Dtype::f16 || a == Dtype::bf16)) return arch.half;
  if (a == b && a == Dtype::int8) return arch.int8;
  return {};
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
