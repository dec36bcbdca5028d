// The codes and scales that a row of values may be stored as, and the verdict that follows.
#pragma once

#include "ops/quant/open_recipe.h"
#include "ops/rowwise/operation.h"

namespace fp8check {

// One call follows one of these throughout.
struct Variant {
  RowForm form;
  std::optional<Quantizer> quantizer;
};

struct RowJudge : RowCase {
  using RowCase::RowCase;

  const Tensor& out = tensor("out");
  Tensor scales = quant ? quant->scales_in(whole).contiguous() : Tensor();
  bool has_row_scales = quant && !quant->is_static;
  EqualRows equal_rows{row_tensors()};

  // The inputs and outputs that have a part for each row.
  [[nodiscard]] std::vector<Tensor> row_tensors() const;

  // Each of these forms with each of these recipes.
  [[nodiscard]] std::vector<Variant> variants(const std::vector<RowForm>& tried,
                                              const Names& recipes) const;
  // The declared recipe, or else the reference's.
  [[nodiscard]] Names usual() const { return {quant ? quant->usual : ""}; }

  // Gives what each element of a row may hold, and each of its blocks' scales.
  using Sink = std::function<void(int64_t, const AllowedCodes&)>;
  void visit(const Variant& variant, int64_t row, std::span<const Interval> values,
             const Sink& of_code, const Sink& of_scale) const;

  // Unless `to_the_end`, it stops at the first row that is wrong.
  [[nodiscard]] Verdict verdict_under(const Variant& variant, bool to_the_end) const;

  // The scalings that a group's stored scale shows. If it shows none, the expected one and false.
  [[nodiscard]] std::pair<std::vector<Scaling>, bool> scalings_of(const Quantizer& quantizer,
                                                                  Rounds rounds, int64_t block,
                                                                  const AmaxInterval& amax) const;

  // For each of `tried`, whether every finite group keeps to it under this form.
  [[nodiscard]] std::vector<bool> fitting_finite_groups(
      const RowForm& form, const std::vector<TriedRecipe>& tried) const;

  // The verdict under the first of those variants that every element keeps to.
  [[nodiscard]] std::optional<Verdict> first_fit(const std::vector<RowForm>& tried,
                                                 const Names& recipes) const;
};

}  // namespace fp8check
