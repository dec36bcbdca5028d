// Interval arithmetic through a kernel's roundings. docs/layer.md explains its use.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "quantize.h"

namespace fp8check {

constexpr double kRoundoff = 0x1p-24;  // of f32

// What the reference holds at some step, and the least and the most that a legal kernel can.
// Rounding is monotonic, so a rounded span runs from one rounded end to the other.
struct Span {
  double value;
  double low = value, high = value;

  // Anything is legal, NaN included.
  static Span open(double value) { return {value, -INFINITY, INFINITY}; }
  [[nodiscard]] bool is_open() const { return low == -INFINITY && high == INFINITY; }
  [[nodiscard]] double radius() const { return std::max(value - low, high - value); }

  [[nodiscard]] Span rounded(Dtype dtype) const;
  // As an f32 or wider register holds it: rounded or not, and flushed to zero or not.
  [[nodiscard]] Span held() const;
  [[nodiscard]] Span widened(double relative, double absolute = 0) const;
};

// Exact, for factors of 24 bits.
Span operator*(const Span& x, const Span& y);

// The sum of the terms, added in any order in f32 or wider.
Span sum_in_any_order(std::span<const Span> terms);

// What a quantizer's amax can be, over the values under one scale.
struct AmaxSpan {
  explicit AmaxSpan(std::span<const Span> values);

  Amax value, low, high;
  bool open = false;
};

// The legal scalings at both ends of an amax that is a value of `grid`. With `near`, also those of
// the first and the last amax that give this scale, or come closest to it.
std::vector<Scaling> scalings_within(const Quantizer& quantizer, const AmaxSpan& amax, Dtype grid,
                                     float near = NAN);

// The codes that a value can get under any of these scalings; `expected` is under the first.
LegalCodes codes_within(const Quantizer& quantizer, const Span& x,
                        std::span<const Scaling> scalings);

}  // namespace fp8check
