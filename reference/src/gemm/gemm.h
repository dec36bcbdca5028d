// A scaled matrix product, out[m,n] = bias[n] + sum over k of (a[m,k]*sa) * (b[n,k]*sb), and the
// freedoms that its contract gives a kernel.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "fp8check/tensor.h"
#include "units/unit.h"

namespace fp8check {

constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
constexpr int64_t round_up(int64_t x, int64_t y) { return ceil_div(x, y) * y; }

// K may be cut at any multiple of this.
constexpr int64_t kCut = 32;
// A unit that is narrower than f32 must be emptied at least this often.
constexpr int64_t kPromotion = 128;
// Significant bits that a legal unit keeps.
constexpr int kUnitBits = 14;

struct Operand {
  Tensor codes;               // [rows, K], contiguous
  std::vector<float> scales;  // [ceil(rows / rows_per_scale), groups], row-major
  int64_t rows_per_scale = 1;
  int64_t groups = 1;  // scales along K

  [[nodiscard]] float scale(int64_t row, int64_t group) const {
    return scales[row / rows_per_scale * groups + group];
  }
  [[nodiscard]] Row row(int64_t row, int64_t k) const {
    return {codes.dtype(), codes.data() + row * codes.strides()[0] + k * codes.strides()[1]};
  }
};

struct GemmContract {
  Dtype out = Dtype::bf16;
  bool promoted = true;           // false: the running sum may stay in a narrow unit
  Dtype partials = Dtype::f32;    // split-K slices are rounded to this, and added in it
  int64_t splits = 0;             // the most slices with narrow partials; 0: not stated
  bool bias_after_round = false;  // out = round(round(sum) + bias)

  // Of the output, and of each narrow slice. Sums of narrow slices may also go to nearest.
  Rounding rounding = Rounding::nearest_even;
  Rounding bias_rounding = Rounding::nearest_even;  // the second one, with `bias_after_round`
  Overflow overflow = Overflow::ieee;               // only an FP8 output saturates
  bool divides = false;                             // by the result scale

  [[nodiscard]] bool truncates() const { return rounding == Rounding::toward_zero; }
  [[nodiscard]] bool saturates() const { return overflow == Overflow::saturate; }
};

struct Gemm {
  Operand a, b;
  int64_t group = kPromotion;  // K under one scale: 32, 64 or 128, or at least K
  std::vector<float> bias;     // [N], or empty
  GemmContract contract;
  std::optional<float> result_scale{};  // positive; it scales the sum and the bias of an FP8 output

  [[nodiscard]] int64_t m() const { return a.codes.shape()[0]; }
  [[nodiscard]] int64_t n() const { return b.codes.shape()[0]; }
  [[nodiscard]] int64_t k() const { return a.codes.shape()[1]; }
  // Bounds take K in blocks of this length, each under one scale.
  [[nodiscard]] int64_t block() const { return a.groups > 1 ? group : kPromotion; }
  [[nodiscard]] int64_t group_at(int64_t k) const { return a.groups > 1 ? k / group : 0; }

  // From a sum to what the output rounds, and back.
  [[nodiscard]] double scaled(double sum) const {
    return !result_scale ? sum : contract.divides ? sum / *result_scale : sum * *result_scale;
  }
  [[nodiscard]] double unscaled(double x) const {
    return !result_scale ? x : contract.divides ? x * *result_scale : x / *result_scale;
  }
  // Whether the result scale can change a significand, since it is no power of two.
  [[nodiscard]] bool result_scale_rounds() const;
};

// The output code of `sum`, which holds the bias unless the contract adds it after rounding.
// `rounding` replaces the contract's.
uint32_t output_code(const Gemm& gemm, int64_t column, double sum,
                     std::optional<Rounding> rounding = {});

// One element's sum with no rounding error, rounded to odd: its output_code is correctly rounded.
double exact_sum(const Gemm& gemm, int64_t row, int64_t column);

}  // namespace fp8check
