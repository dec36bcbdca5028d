// Interval arithmetic through a kernel's roundings. docs/bounds.md explains its use.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "quant/quantize.h"

namespace fp8check {

constexpr double kRoundoff = 0x1p-24;  // of f32

// What the reference holds at some step, and the least and the most that a legal kernel can.
// Rounding is monotonic, so a rounded interval runs from one rounded end to the other.
struct Interval {
  double value;
  double low = value, high = value;

  // Anything is legal, NaN included.
  static Interval open(double value) { return {value, -INFINITY, INFINITY}; }
  [[nodiscard]] bool is_open() const { return low == -INFINITY && high == INFINITY; }
  [[nodiscard]] double radius() const { return std::max(value - low, high - value); }

  [[nodiscard]] Interval rounded(Dtype dtype) const;
  // As an f32 or wider register holds it: rounded or not, and flushed to zero or not.
  [[nodiscard]] Interval held() const;
  [[nodiscard]] Interval widened(double relative, double absolute = 0) const;
};

// Exact, for factors of 24 bits.
Interval operator*(const Interval& x, const Interval& y);

// The sum of the terms, added in any order in f32 or wider.
Interval sum_in_any_order(std::span<const Interval> terms);

// What a quantizer's amax can be, over the values under one scale.
struct AmaxInterval {
  explicit AmaxInterval(std::span<const Interval> values);

  Amax value, low, high;
  bool open = false;
};

// The legal scalings at both ends of an amax that is a value of `grid`. With `near`, also those of
// the first and the last amax that give this scale, or come closest to it.
std::vector<Scaling> scalings_within(const Quantizer& quantizer, const AmaxInterval& amax,
                                     Dtype grid, float near = NAN);

// The codes that a value can get under any of these scalings; `expected` is under the first.
LegalCodes codes_within(const Quantizer& quantizer, const Interval& x,
                        std::span<const Scaling> scalings);

}  // namespace fp8check
