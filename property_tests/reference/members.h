// Random parametric units.
#pragma once

#include <array>

#include "numerics/random.h"
#include "units/parametric_unit.h"

namespace fp8check::testing {

inline Rounding any_rounding(Random& random) {
  using enum Rounding;
  constexpr std::array kRoundings{toward_zero, toward_zero, down, down, nearest_even, nearest_away};
  return kRoundings[random.below(kRoundings.size())];
}

// Every parameter is drawn on its own, so most are units that nobody would build.
inline ParametricUnit any_member(Random& random) {
  using Subnormal = ParametricUnit::Subnormal;
  const auto rarely = [&] { return random.below(4) == 0; };
  const auto subnormal = [&] {
    return static_cast<Subnormal>(rarely() ? random.between(2, 3) : 0);
  };
  ParametricUnit unit;
  unit.length = 1 << random.between(0, 7);
  unit.step_mask = static_cast<int>(random.bits() & random.bits()) & (unit.length - 1);
  unit.group_mask = static_cast<int>(random.bits()) & (unit.length - 1) & ~unit.step_mask;
  for (const auto member : kCuts) {
    if (random.below(3) != 0)
      unit.*member = {random.between(4, kMostCutBits), any_rounding(random)};
  }
  unit.result = {rarely() ? random.between(4, 23) : 23, any_rounding(random)};
  unit.c_enters = static_cast<ParametricUnit::Stage>(random.below(3));
  unit.c_lead = rarely() ? random.between(1, 4) : 0;
  unit.c_reach = rarely() ? random.between(4, kMostCutBits) : ParametricUnit::kAll;
  unit.zero_c_exponent = rarely() ? ParametricUnit::kNoFloor : random.between(-150, -126);
  for (bool* flag :
       {&unit.normalises_products, &unit.normalises_groups, &unit.normalises_total,
        &unit.adds_c_last, &unit.products_overflow, &unit.saturates, &unit.passes_nan_c}) {
    *flag = rarely();
  }
  unit.subnormal_factors = static_cast<Subnormal>(random.below(4));
  unit.subnormal_c = subnormal();
  unit.subnormal_results = subnormal();
  unit.minus_zero = static_cast<ParametricUnit::MinusZero>(random.below(3));
  unit.nan = rarely() ? 0x7FC00000 : 0xFFC00A3D;
  return unit;
}

// A unit with one or two levels of windows, such as a vendor might build.
inline ParametricUnit plausible_member(Random& random) {
  const auto window = [&](int least) {
    return ParametricUnit::Cut{random.below(3) == 0 ? least : random.between(least, 28),
                               any_rounding(random)};
  };
  ParametricUnit unit;
  unit.length = 1 << random.between(2, 7);
  unit.product = window(13);
  unit.result = {random.below(2) == 0 ? 23 : random.between(13, 23), any_rounding(random)};
  unit.c_enters = static_cast<ParametricUnit::Stage>(random.below(3));
  unit.c = unit.product;
  if (unit.c_enters != ParametricUnit::Stage::products) {
    const int groups = 1 << random.between(0, std::min(4, std::countr_zero(0U + unit.length) - 1));
    unit.group_mask = (groups - 1) * (random.below(4) == 0 ? 1 : unit.length / groups);
    unit.c = unit.group = random.below(4) == 0 ? ParametricUnit::Cut{} : window(unit.product.bits);
    unit.normalises_groups = random.below(4) == 0;
    if (unit.c_enters == ParametricUnit::Stage::total && random.below(2) == 0) {
      unit.total = window(24);
      unit.c = window(23);
    }
  }
  unit.adds_c_last = random.below(8) == 0;
  unit.normalises_products = random.below(8) == 0;
  if (random.below(6) == 0) unit.subnormal_factors = ParametricUnit::Subnormal::normalised;
  if (random.below(6) == 0)
    unit.subnormal_c = unit.subnormal_results = ParametricUnit::Subnormal::flushed;
  unit.minus_zero = static_cast<ParametricUnit::MinusZero>(random.below(3));
  unit.nan = unit.invalid_nan = random.below(2) == 0 ? 0x7FC00000 : 0xFFFFFFFF;
  return unit;
}

}  // namespace fp8check::testing
