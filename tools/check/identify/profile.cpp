#include "identify/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "core/contract.h"
#include "fp8check/check.h"
#include "judge/comparison.h"
#include "numerics/format_traits.h"
#include "ops/mma/operands.h"
#include "units/parametric_unit.h"

namespace fp8check {
namespace {

std::optional<Profile>& in_use() {
  static std::optional<Profile> profile;
  return profile;
}

// `known`, with the arithmetic that was found in its place.
Unit measured(Unit known, const ParametricUnit& found) {
  const bool is_new = known.evidence == Evidence::assumed || as_parametric(known) != found;
  known.evidence = Evidence::measured;
  if (!is_new) return known;
  return unit_with(found, known.name);
}

bool is_weak(const Unit& unit) { return unit.probed && !bounds_hold_for(as_parametric(unit)); }

// Operations with `a_dtype` are matrix products, whose reference replays the unit.
bool is_product(const Case& judged) { return judged.keys.contains("a_dtype"); }

bool may_use_weak_unit(const Case& judged, const Operation& operation) {
  const bool dequantizes =
      judged.keys.contains("dequantize") && judged.keys.at("dequantize") != "none";
  if (is_product(judged) && !dequantizes) return std::ranges::any_of(units_of(judged), is_weak);
  const Arch& arch = find_arch(judged.arch);
  const auto too_narrow = [&](const Unit& unit) {
    return is_weak(unit) ||
           (unit.probed && is_narrow(unit) && operation.signature().units == UnitUse::wide_halves);
  };
  return operation.multiply_adds(judged) > 0 && judged.kernel != "paged-store" &&
         (std::ranges::any_of(arch.fp8, is_weak) || std::ranges::any_of(arch.half, too_narrow));
}

}  // namespace

const Arch& built_in_arch(const std::string& name) {
  return built_in_archs()[find_name("arch", name, names_in(built_in_archs()))];
}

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

void use_profile(const Profile& profile) {
  use_no_profile();
  in_use() = profile;
  if (profile.ran_on == RanOn::emulated) return;
  Arch arch = built_in_arch(profile.arch);
  // The first of the profile's units becomes the default.
  for (auto probed = profile.units.rbegin(); probed != profile.units.rend(); ++probed) {
    std::vector<Unit>& units = is_fp8(probed->forms.front().a) ? arch.fp8 : arch.half;
    const auto unit = std::ranges::find(units, probed->name, &Unit::name);
    *unit = measured(*unit, probed->arithmetic);
    std::rotate(units.begin(), unit, unit + 1);
  }
  arch.scales_in_unit &= arch.fp8.front().name == built_in_arch(arch.name).fp8.front().name;
  replace_arch(arch);
}

void use_no_profile() {
  if (const std::optional<Profile>& profile = in_use()) replace_arch(built_in_arch(profile->arch));
  in_use().reset();
}

void expect_no_other_profile(const std::string& arch) {
  const std::optional<Profile>& profile = in_use();
  if (profile && profile->arch != arch) {
    throw Error(fmt::format("the profile is for {}, and not for {}", profile->arch, arch));
  }
}

bool is_confirmed_for(const Unit& unit, const Case& mma) {
  const std::optional<Profile>& profile = in_use();
  if (!unit.probed || !profile) return true;
  return dtype_key(mma, "out_dtype") == Dtype::f32 &&
         std::ranges::any_of(profile->units, [&](const ProbedUnit& probed) {
           return probed.name == unit.name && std::ranges::count(probed.forms, form_of(mma)) > 0;
         });
}

void allow_for_weak_unit(const Case& judged, Verdict& verdict) {
  // A schedule in a failure is an illegal one that gave every bit.
  if (!in_use() || verdict.status != Status::fail || verdict.method == Method::replay ||
      !verdict.schedule.empty()) {
    return;
  }
  const Operation& operation = find_operation(judged.kernel);
  if (!may_use_weak_unit(judged, operation)) return;
  if (is_product(judged)) {
    const Case expected = reference(judged);
    const Tensor& codes = expected.tensors.at("out");
    Comparison comparison("out", judged.tensors.at("out"));
    for (int64_t i = 0; i < codes.size(); ++i)
      comparison.add(i, {static_cast<uint32_t>(codes.code(i))});
    if (comparison.wrong() == 0) {
      verdict = comparison.verdict(Method::replay);
      verdict.unit = default_unit(judged).name;
      verdict.schedule = verdict.unit + ": the default schedule";
      verdict.evidence = name_of(Evidence::measured);
      return;
    }
    // Where the unit loses nothing of an exact sum, it is not to blame.
    if (verdict.method == Method::exact && operation.judge(expected).status != Status::fail) return;
  }
  verdict = {};
  verdict.status = Status::not_run;
  verdict.notes = {
      "it cannot be judged: no schedule replays it, and it misses limits that do not hold for the "
      "profile's matrix unit"};
}

const Arch& arch_of(const Case& contract) { return find_arch(contract.arch); }

}  // namespace fp8check
