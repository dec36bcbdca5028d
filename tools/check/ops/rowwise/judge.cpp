// Finding a form and a recipe under which every element of a row operation is legal.
#include "ops/rowwise/judge.h"

#include <fmt/format.h>

#include <atomic>
#include <cfloat>
#include <utility>

#include "judge/compare_rows.h"
#include "ops/quant/judge.h"

namespace fp8check {
namespace {

// Judges a group's scale, and gives the scalings that its codes may then follow.
std::vector<Scaling> scalings_of(const RowJudge& judge, const RowForm& form,
                                 const Quantizer& quantizer, int64_t block,
                                 std::span<const Interval> group, const RowJudge::Sink& of_scale) {
  const Tensor& scales = judge.scales;
  const Dtype dtype = scales.dtype();
  if (judge.quant_contract().is_static) {
    const auto given = static_cast<float>(judge.tensor("scale").value(0));
    if (block == 0 && scales.size() > 0) of_scale(0, {scale_code(dtype, given)});
    return {quantizer.given(given)};
  }
  const AmaxInterval amax(group);
  const auto got = static_cast<uint32_t>(scales.code(block));
  if (amax.open) return {{1, 1, false, true}};
  std::vector<Scaling> legal =
      scalings_within(quantizer, amax, form.rounds == Rounds::none ? Dtype::f32 : form.dtype,
                      static_cast<float>(scales.value(block)));
  const Scaling expected = legal.front();
  std::erase_if(legal, [&](const Scaling& scaling) {
    return ulp_distance(dtype, scale_code(dtype, scaling.scale), got) > 0;
  });
  of_scale(block, {legal.empty() ? scale_code(dtype, expected.scale) : got});
  return legal.empty() ? std::vector{expected} : legal;
}

// What the quantizer is given. A value that any legal kernel can hold as NaN or Inf is Inf here, so
// a product that overflows counts as an infinite input.
Tensor quantizer_input(const RowCase& judged) {
  Tensor x(Dtype::f32, judged.tensor("out").shape());
  for (const RowForm& form : judged.forms) {
    x = judged.values(form, Dtype::f32, [&](int64_t i, const Interval& y) {
      const bool finite = y.low >= -FLT_MAX && y.high <= FLT_MAX && std::isfinite(x.value(i));
      return finite ? y.value : INFINITY;
    });
  }
  return x;
}

}  // namespace

std::vector<Tensor> RowJudge::row_tensors() const {
  std::vector<Tensor> tensors = row_inputs();
  tensors.push_back(out);
  if (has_row_scales) tensors.push_back(scales);
  return tensors;
}

std::vector<Variant> RowJudge::variants(const std::vector<RowForm>& tried,
                                        const Names& recipes) const {
  std::vector<Variant> all;
  for (const RowForm& form : tried) {
    if (!quant) all.push_back({form, std::nullopt});
    for (const std::string& recipe : quant ? recipes : Names{}) {
      for (const Quantizer& variant : quant_contract().variants_of(recipe))
        all.push_back({form, variant});
    }
  }
  return all;
}

void RowJudge::visit(const Variant& variant, int64_t row, std::span<const Interval> values,
                     const Sink& of_code, const Sink& of_scale) const {
  const int64_t length = std::ssize(values);
  int64_t index = row * length;
  if (!variant.quantizer) {
    for (const Interval& y : values) of_code(index++, codes_of(out.dtype(), y));
    return;
  }
  const int64_t width = quant_contract().blocks(out.shape()).width;
  for (int64_t k = 0, block = row * ceil_div(length, width); k < length; k += width, ++block) {
    const auto group = values.subspan(k, std::min(width, length - k));
    const std::vector<Scaling> scalings =
        scalings_of(*this, variant.form, *variant.quantizer, block, group, of_scale);
    for (const Interval& y : group) {
      const LegalCodes legal = codes_within(*variant.quantizer, y, scalings);
      of_code(index++, {legal.expected, legal.low, legal.high, legal.nan});
    }
  }
}

Verdict RowJudge::verdict_under(const Variant& variant, bool to_the_end) const {
  Comparison all_codes("out", out);
  Comparison all_scales("out_scale", scales);
  std::atomic<bool> stop = false;
  fast::parallel_for(out.size() == 0 ? 0 : std::ssize(equal_rows.sets), [&](int64_t set) {
    if (stop) return;
    const std::span<const int64_t> rows = equal_rows.sets[set];
    std::vector<AllowedCodes> of_codes;
    std::vector<AllowedCodes> of_scales;
    visit(
        variant, rows.front(), operation.row(*this, variant.form, rows.front()),
        [&](int64_t, const AllowedCodes& allowed) { of_codes.push_back(allowed); },
        [&](int64_t, const AllowedCodes& allowed) { of_scales.push_back(allowed); });
    const bool right_codes = compare_equal_rows(all_codes, rows, of_codes);
    const bool right_scales =
        compare_equal_rows(all_scales, has_row_scales ? rows : rows.first(1), of_scales);
    if (!to_the_end && !(right_codes && right_scales)) stop = true;
  });
  Verdict verdict = combine({all_codes.verdict(Method::bound), all_scales.verdict(Method::bound)});
  verdict.schedule = describe(variant.form);
  if (variant.quantizer)
    verdict.schedule += fmt::format(", recipe={}", variant.quantizer->recipe().name);
  return verdict;
}

std::optional<Verdict> RowJudge::first_fit(const std::vector<RowForm>& tried,
                                           const Names& recipes) const {
  for (const Variant& variant : variants(tried, recipes)) {
    Verdict found = verdict_under(variant, false);
    if (found.status != Status::fail) return found;
  }
  return std::nullopt;
}

Verdict RowOperation::judge(const Case& judged) const {
  const RowJudge rows(judged);
  const bool any_recipe = rows.quant && !rows.quant->declared;
  std::optional<Verdict> fit = rows.first_fit(rows.forms, rows.usual());
  if (!fit && any_recipe) fit = rows.first_fit(rows.forms, recipe_names());
  if (fit && any_recipe && has_non_finite(rows.out)) {
    const auto fitting_recipes = [&] {
      Names names = recipe_names();
      std::erase_if(names, [&](const auto& name) { return !rows.first_fit(rows.forms, {name}); });
      return names;
    };
    const QuantOutputs outputs(*rows.quant, quantizer_case(judged, quantizer_input(rows)));
    if (auto failure = finite_input_failure(outputs, fitting_recipes)) {
      failure->method = Method::bound;
      return *failure;
    }
  }
  if (fit) return *fit;

  std::vector<Verdict> failures;
  for (const Variant& variant : rows.variants(rows.forms, rows.usual())) {
    failures.push_back(rows.verdict_under(variant, true));
  }
  Verdict nearest = *std::ranges::min_element(failures, {}, &Verdict::wrong);
  nearest.notes.push_back("the counts are for " + std::exchange(nearest.schedule, ""));
  return nearest;
}

}  // namespace fp8check
