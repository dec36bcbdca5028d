#include "core/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/contract.h"
#include "core/mma_operands.h"
#include "units/parametric_unit.h"

namespace fp8check {
namespace {

// `known`, with the arithmetic that was found in its place.
Unit as_measured(Unit known, const ParametricUnit& found) {
  const bool is_new = known.evidence == Evidence::assumed || as_parametric(known) != found;
  known.evidence = Evidence::measured;
  if (!is_new) return known;
  return unit_with(found, known.name);
}

// The first of the probed units becomes the default.
Arch with_measured_units(const Arch& built_in, const std::vector<ProbedUnit>& all_probed) {
  Arch arch = built_in;
  for (auto probed = all_probed.rbegin(); probed != all_probed.rend(); ++probed) {
    const Dtype a = probed->forms.front().a;
    const std::vector<Unit> units = is_fp8(a) ? arch.fp8_units() : arch.half_units();
    const auto unit = std::ranges::find(units, probed->name, &Unit::name);
    if (unit == units.end()) continue;  // files can show operands that the arch has no unit for
    const Dtype own = is_fp8(a) ? arch.e4m3 : Dtype::f16;
    arch = with_default_unit(arch, own, own, as_measured(*unit, probed->arithmetic));
  }
  return arch;
}

}  // namespace

Unit unit_with(const ParametricUnit& arithmetic, const std::string& name) {
  const OneWindow window{arithmetic.length, arithmetic.product.bits, arithmetic.result.bits,
                         arithmetic.zero_c_exponent};
  Unit unit{name, window, Evidence::measured, Expansion::none, true};
  // One window has faster kernels.
  if (window.alignment_bits == ParametricUnit::kAll || as_parametric(unit) != arithmetic)
    unit.family = arithmetic;
  return unit;
}

Form form_of(const Case& mma) {
  return {dtype_key(mma, "a_dtype"), dtype_key(mma, "b_dtype"), is_scaled(mma)};
}

std::string describe(const Form& form) {
  return fmt::format("{} x {}{}", name_of(form.a), name_of(form.b),
                     form.scaled ? " with block scales" : "");
}

Profile::Profile(const std::string& arch_name, RanOn where, std::string origin,
                 std::vector<ProbedUnit> probed)
    : ran_on(where),
      source(std::move(origin)),
      units(std::move(probed)),
      arch(find_arch(arch_name)) {
  if (ran_on != RanOn::emulated) arch = with_measured_units(arch, units);
}

const Arch& arch_with(const Profile* profile, const std::string& name) {
  const Arch& built_in = find_arch(name);
  if (profile == nullptr) return built_in;
  if (profile->arch.name == built_in.name) return profile->arch;
  throw Error(
      fmt::format("the profile is for {}, and not for {}", profile->arch.name, built_in.name));
}

const Arch& arch_of(const Case& contract) {
  return arch_with(contract.profile.get(), contract.arch);
}

bool is_confirmed_for(const Unit& unit, const Case& mma) {
  if (!unit.probed || !mma.profile) return true;
  return dtype_key(mma, "out_dtype") == Dtype::f32 &&
         std::ranges::any_of(mma.profile->units, [&](const ProbedUnit& probed) {
           return probed.name == unit.name && std::ranges::count(probed.forms, form_of(mma)) > 0;
         });
}

}  // namespace fp8check
