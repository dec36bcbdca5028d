// Finding a form and a recipe under which every element of a row operation is legal.
#include <fmt/format.h>

#include <atomic>
#include <cfloat>
#include <utility>

#include "fast/parallel.h"
#include "ops/quant/non_finite.h"
#include "ops/rowwise/limits.h"

namespace fp8check {
namespace {

// Unless `to_the_end`, it stops at the first row that is wrong.
Verdict verdict_of(const RowOperation& operation, const Case& judged, const RowLimits& limits,
                   const Variant& variant, bool to_the_end) {
  Comparison codes("out", limits.out);
  Comparison scales("out_scale", limits.scales);
  std::atomic<bool> stop = false;
  fast::parallel_for(limits.out.size() == 0 ? 0 : limits.out.shape()[0], [&](int64_t row) {
    if (stop) return;
    Comparison own_codes = codes.part();
    Comparison own_scales = scales.part();
    const auto add = [](Comparison* comparison, int64_t index, const AllowedCodes& allowed) {
      comparison->add(index, allowed);
      comparison->note_limit(allowed);
    };
    limits.visit(variant, row, operation.row(judged, variant.form, row),
                 std::bind_front(add, &own_codes), std::bind_front(add, &own_scales));
    if (!to_the_end && own_codes.wrong() + own_scales.wrong() > 0) stop = true;
    codes.merge(own_codes);
    scales.merge(own_scales);
  });
  Verdict whole = combine({codes.verdict(Method::bound), scales.verdict(Method::bound)});
  whole.schedule = describe(judged, variant.form);
  if (variant.quantizer)
    whole.schedule += fmt::format(", recipe={}", variant.quantizer->recipe().name);
  return whole;
}

// What the quantizer is given. A value that any legal kernel can hold as NaN or Inf is Inf here, so
// a product that overflows counts as an infinite input.
Tensor quantizer_input(const RowOperation& operation, const Case& judged) {
  Tensor x(Dtype::f32, judged.tensors.at("out").shape());
  fast::parallel_for(x.shape()[0], [&](int64_t row) {
    for (const RowForm& form : forms_of(judged)) {
      int64_t i = row * x.shape()[1];
      for (const Interval& y : operation.row(judged, form, row)) {
        const bool finite = y.low >= -FLT_MAX && y.high <= FLT_MAX && std::isfinite(x.value(i));
        x.set_value(i++, finite ? y.value : INFINITY);
      }
    }
  });
  return x;
}

Names fitting_recipes(const RowOperation& operation, const Case& judged, const RowLimits& limits) {
  Names names = recipe_names();
  std::erase_if(names, [&](const std::string& name) {
    return !first_fit(operation, judged, limits, limits.variants(forms_of(judged), {name}));
  });
  return names;
}

}  // namespace

std::optional<Verdict> first_fit(const RowOperation& operation, const Case& judged,
                                 const RowLimits& limits, const std::vector<Variant>& variants) {
  for (const Variant& variant : variants) {
    Verdict found = verdict_of(operation, judged, limits, variant, false);
    if (found.status != Status::fail) return found;
  }
  return std::nullopt;
}

Verdict RowOperation::judge(const Case& judged) const {
  const RowLimits limits(judged, setting_of(judged));
  const std::vector<Variant> usual = limits.variants(forms_of(judged), limits.usual());
  const bool any_recipe = limits.setting && !limits.setting->declared;
  std::optional<Verdict> fit = first_fit(*this, judged, limits, usual);
  if (!fit && any_recipe)
    fit = first_fit(*this, judged, limits, limits.variants(forms_of(judged), {}));
  if (fit && any_recipe && has_non_finite(limits.out)) {
    Case part = quantizer_case(judged);
    part.tensors["x"] = quantizer_input(*this, judged);
    const auto recipes = [&] { return fitting_recipes(*this, judged, limits); };
    if (auto failure = finite_input_failure({*limits.setting, part}, recipes)) {
      failure->method = Method::bound;
      return *failure;
    }
  }
  if (fit) return *fit;

  std::vector<Verdict> failures;
  failures.reserve(usual.size());
  for (const Variant& variant : usual)
    failures.push_back(verdict_of(*this, judged, limits, variant, true));
  Verdict nearest = *std::ranges::min_element(failures, {}, &Verdict::wrong);
  nearest.notes.push_back("the counts are for " + std::exchange(nearest.schedule, ""));
  return nearest;
}

}  // namespace fp8check
