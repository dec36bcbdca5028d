// The arithmetic of a ParametricUnit, and how that family relates to the others.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "units/unit.h"

namespace fp8check {

// The most bits that a cut may keep, short of all. Sums of cut terms are then exact in a double.
constexpr int kMostCutBits = 40;

inline constexpr std::array kCuts{&ParametricUnit::product, &ParametricUnit::group_sum,
                                  &ParametricUnit::group,   &ParametricUnit::total,
                                  &ParametricUnit::c,       &ParametricUnit::guard,
                                  &ParametricUnit::result};

// a[k]*b[k], with its block scales.
struct Product {
  double value;
  int64_t k;
  std::array<int, 3> exponents;  // by ParametricUnit::Subnormal, but for `flushed`
  bool subnormal_factor;
  bool nan_factor;
};

// Those that are +0 are left out.
std::vector<Product> products_of(const Row& a, const Row& b, int64_t k);

// d as an f32 code, as is c. Its cost grows with the number of products, and hardly with k.
uint32_t dot(const ParametricUnit& unit, std::span<const Product> products, int64_t k, uint32_t c);

int products_per_step(const ParametricUnit& unit);
int groups_per_step(const ParametricUnit& unit);

// Of all its cuts.
int fewest_bits(const ParametricUnit& unit);

// Whether a long chain loses more than f32 would as c grows. A unit that cuts products only against
// each other does not, so emptying it gains nothing.
bool needs_promotion(const Unit& unit);

// Whether it is a unit that the exact probes and the limits of docs/bounds.md allow for.
bool bounds_hold_for(const ParametricUnit& unit);

// The parameters that give the same f32 results as `unit`, which is a floating-point one whose
// steps have a power of two of products.
ParametricUnit as_parametric(const Unit& unit);

}  // namespace fp8check
