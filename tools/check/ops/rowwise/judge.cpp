// Finding a form and a recipe under which every element of a row operation is legal.
#include "ops/rowwise/judge.h"

#include <fmt/format.h>

#include <atomic>
#include <cfloat>
#include <utility>

#include "judge/compare_rows.h"
#include "judge/one_recipe.h"
#include "ops/quant/judge.h"

namespace fp8check {
namespace {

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

// The verdict under the first pair of a form and a recipe that fits, with all that the run may
// still choose from.
std::optional<Verdict> under_any_choice(const RowJudge& rows) {
  const QuantContract& contract = rows.quant_contract();
  const std::vector<TriedRecipe> tried = recipes_to_try(contract, rows.scales);
  std::vector<std::vector<bool>> fits;
  for (const RowForm& form : rows.forms) fits.push_back(rows.fitting_finite_groups(form, tried));
  std::vector<RecipeChoice> choices;
  std::vector<std::pair<Variant, RecipeChoice>> pairs;
  for (size_t i = 0; i < tried.size(); ++i) {
    for (size_t form = 0; form < fits.size(); ++form) {
      if (!fits[form][i]) continue;
      RecipeChoice choice = tried[i].choice;
      choice.roundings = rows.describe(rows.forms[form]);
      std::erase(choice.roundings, ',');
      pairs.emplace_back(Variant{rows.forms[form], tried[i].quantizer}, choice);
      add_choice(choices, choice);
    }
  }
  std::ranges::stable_partition(pairs, [&](const auto& pair) {
    return is_named(pair.second) && pair.second.recipe == contract.usual;
  });
  for (const auto& [variant, choice] : pairs) {
    Verdict verdict = rows.verdict_under(variant, false);
    if (verdict.status == Status::fail) continue;
    if (!is_named(choice)) verdict.schedule = label_of(choice);
    if (!contract.declared && has_non_finite(rows.out)) {
      const QuantOutputs outputs(contract, quantizer_case(rows.whole, quantizer_input(rows)));
      if (auto failure = finite_input_failure(contract, outputs, choices)) {
        failure->method = Method::bound;
        return failure;
      }
    }
    verdict.choices = std::move(choices);
    return verdict;
  }
  return std::nullopt;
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

std::pair<std::vector<Scaling>, bool> RowJudge::scalings_of(const Quantizer& quantizer,
                                                            Rounds rounds, int64_t block,
                                                            const AmaxInterval& amax) const {
  const Dtype stored = scales.dtype();
  const auto is_wrong = [&](const Scaling& scaling) {
    return ulp_distance(stored, scale_code(stored, scaling.scale), scales.code(block)) > 0;
  };
  if (!has_row_scales) {
    const Scaling given = quantizer.given(static_cast<float>(tensor("scale").value(0)));
    return {{given}, block >= scales.size() || !is_wrong(given)};
  }
  if (amax.open) return {{{1, 1, false, true}}, true};
  std::vector<Scaling> legal =
      scalings_within(quantizer, amax, rounds == Rounds::none ? Dtype::f32 : dtype,
                      static_cast<float>(scales.value(block)));
  const Scaling expected = legal.front();
  std::erase_if(legal, is_wrong);
  if (legal.empty()) return {{expected}, false};
  return {legal, true};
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
    const AmaxInterval amax(has_row_scales ? group : group.first(0));
    const auto [scalings, is_legal] =
        scalings_of(*variant.quantizer, variant.form.rounds, block, amax);
    if (block < scales.size() && !amax.open) {
      of_scale(block, {is_legal ? static_cast<uint32_t>(scales.code(block))
                                : scale_code(scales.dtype(), scalings.front().scale)});
    }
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
  const bool is_open = rows.quant && (!rows.quant->declared || rows.forms.size() > 1);
  const std::optional<Verdict> fit =
      is_open ? under_any_choice(rows) : rows.first_fit(rows.forms, rows.usual());
  if (fit) return *fit;

  std::vector<Verdict> failures;
  for (const Variant& variant : rows.variants(rows.forms, rows.usual())) {
    failures.push_back(rows.verdict_under(variant, true));
  }
  Verdict nearest = *std::ranges::min_element(failures, {}, &Verdict::wrong);
  nearest.notes.push_back("the output was compared with the nearest legal choice, " +
                          std::exchange(nearest.schedule, ""));
  return nearest;
}

}  // namespace fp8check
