// The codes and scales that a row of values may be stored as.
#pragma once

#include "ops/rowwise/operation.h"

namespace fp8check {

// One call follows one of these throughout.
struct Variant {
  RowForm form;
  std::optional<Quantizer> quantizer;
};

class RowLimits {
 public:
  RowLimits(const Case& judged, std::optional<QuantContract> quantized);

  // Each form with each of these recipes, or with every one if there are none.
  [[nodiscard]] std::vector<Variant> variants(const std::vector<RowForm>& forms,
                                              const Names& recipes) const;
  // The declared recipe, or else the reference's.
  [[nodiscard]] Names usual() const { return {setting ? setting->usual : ""}; }

  // Gives what each element of a row may hold, and each of its blocks' scales.
  using Sink = std::function<void(int64_t, const AllowedCodes&)>;
  void visit(const Variant& variant, int64_t row, std::span<const Interval> values,
             const Sink& of_code, const Sink& of_scale) const;

  std::optional<QuantContract> setting;
  const Tensor& out;
  Tensor scales;  // unpacked, or empty

 private:
  // Judges a group's scale, and gives the scalings that its codes may then follow.
  [[nodiscard]] std::vector<Scaling> scalings_of(const Quantizer& quantizer, const RowForm& form,
                                                 int64_t block, std::span<const Interval> group,
                                                 const Sink& of_scale) const;

  const Case& judged_;
  int64_t width_ = 0;
};

// The verdict under the first of these ways that every element keeps to.
std::optional<Verdict> first_fit(const RowOperation& operation, const Case& judged,
                                 const RowLimits& limits, const std::vector<Variant>& variants);

}  // namespace fp8check
