// A GEMM kernel on the CPU, with more freedoms than a Schedule has, and with places for faults.
#pragma once

#include <array>
#include <functional>

#include "faults/cast_faults.h"
#include "gemm/schedule.h"
#include "ops/gemm/operation.h"

namespace fp8check {

// Consecutive K that the unit sums from zero.
struct KRun {
  int64_t begin, end;
  int64_t scale_at = begin;  // the k whose scales it gets
  bool ends_slice = false;
};

// One split-K slice, [begin, end), cut wherever the scales change.
std::vector<KRun> slice_of(const Gemm& gemm, int64_t begin, int64_t end, int64_t run = kPromotion);

// What an operand holds at a row-major position; zero beyond its end.
double code_value(const Operand& operand, int64_t index);

// One element of an operand, as a right kernel reads it.
struct OperandElement {
  const Gemm& gemm;
  const Operand& operand;
  int64_t row, k;

  [[nodiscard]] Dtype dtype() const { return operand.codes.dtype(); }
  [[nodiscard]] uint64_t code() const { return operand.codes.code(row * gemm.k() + k); }
  [[nodiscard]] double value() const { return code_value(operand, row * gemm.k() + k); }
  [[nodiscard]] float scale() const { return operand.scale(row, gemm.group_at(k)); }
};

// What a kernel does in place of the right thing. All are empty in a right one.
struct GemmHooks {
  using Reader = std::function<double(const OperandElement&)>;
  using Step = std::function<double(double)>;

  std::array<Reader, 2> code{}, scale{};  // of `a` and of `b`
  std::function<std::vector<KRun>(const Gemm&)> runs{};
  std::function<double(const Gemm&, int64_t row, int64_t column)> bias{};
  Step run_sum{}, scale_product{}, running_sum{}, total{};
  Step result_scale{};
  Cast cast{};                  // to an FP8 output
  bool bias_unscaled = false;   // the bias is added after the result scale
  bool stale_unit = false;      // each run starts from the last one's sum
  bool other_bias_add = false;  // than the contract's
  bool first_scales = false;    // every matrix of a batch gets those of the first
};

struct GemmKernel {
  Unit unit;
  bool uneven = false;  // runs and slices
  enum class Order : uint8_t { ascending, reversed, shuffled } order = Order::ascending;
  Dtype partials = Dtype::f32;  // each slice is rounded to this, and so is each sum of slices
  bool f64 = false;
  std::optional<Rounding> rounding{};  // of the output and the slices, if not the contract's
  bool bias_first = false;
  int64_t run_length = kPromotion;   // if the scales allow it
  Dtype rounded_first = Dtype::f32;  // the sum passes through this on its way to the output
  int64_t splits = 1;                // slices of one length
  Schedule::Order scaling = Schedule::Order::product;
  bool fused = true;
  bool rounds_alike =
      false;  // sums of slices and a late bias go as the output does, not to nearest
  // Where the result scale enters. Only `last` divides, and `folded` scales each run and the bias.
  enum class Result : uint8_t { last, last_by_factor, folded } result = Result::last;
  GemmHooks hooks{};

  // The sums before the output's rounding, row-major.
  [[nodiscard]] std::vector<double> sums(const Gemm& gemm) const;
  void multiply(const Gemm& gemm, Tensor out) const;
  void run(Case& filled) const;  // for a case of a GemmOperation

  struct Element {
    uint32_t code;
    double size;  // the root of the sum of squares of its runs' scaled magnitudes
  };
  // One element, at a cost of K. Unless the unit is an exact one, no code may be misread.
  [[nodiscard]] Element element(const Gemm& gemm, int64_t row, int64_t column) const;
};

// Calls fill(gemm, the batch's first, out) for each matrix of a case of a GemmOperation.
void for_each_matrix(Case& filled,
                     const std::function<void(const Gemm&, const Gemm&, Tensor)>& fill);

// A matrix of a batch with the scales of the first.
Gemm with_scales_of(Gemm gemm, const Gemm& first);

}  // namespace fp8check
