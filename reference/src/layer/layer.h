// RMSNorm and SiLU-mul, each with its bound. docs/bounds.md derives them. T is the input's format.
#pragma once

#include "layer/interval.h"

namespace fp8check {

// Both operations are a product f * w, where f is the normalised input or the SiLU.
enum class Rounds : uint8_t {
  last,  // T(f * w)
  each,  // T(T(f) * w)
  none   // f * w, for a quantizer
};

struct RowForm {
  Dtype dtype;  // T
  Rounds rounds;
  bool rounds_residual = false;  // the norm is of T(x + residual), and not of the f32 sum
  bool tanh = false;             // the SiLU may be h * (1 + tanh h) for h = g/2, to 11 bits

  [[nodiscard]] Interval product(const Interval& f, const Interval& w) const;
};

// z / sqrt(mean(z^2) + eps) * weight, for one row.
std::vector<Interval> rmsnorm(const RowForm& form, std::span<const double> z,
                              std::span<const double> weight, double eps);

// gate / (1 + exp(-gate)) * up.
Interval silu_mul(const RowForm& form, const Interval& gate, const Interval& up);

}  // namespace fp8check
