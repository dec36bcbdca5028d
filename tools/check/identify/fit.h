// Fitting a unit to some dot products, and confirming it on the others.
#pragma once

#include <span>
#include <string>

#include "identify/search.h"
#include "numerics/names.h"

namespace fp8check {

constexpr int64_t kLeastConfirmations = 100'000;

struct Fit {
  ParametricUnit unit;  // the nearest that was found
  int64_t observed = 0;
  int64_t confirmed_on = 0;  // distinct dot products that played no part in the fit

  // Why it does not count. Empty if it does.
  std::string objection;

  int64_t missed = 0;        // of all that were observed
  int64_t other_bits = 0;    // not missed, but with another sign of zero or another NaN
  Names examples;            // the simplest misses
  double largest_ulps = 0;   // from the fit
  double largest_error = 0;  // from the exact sum, as a part of the largest term
};

// The cases are of `mma` on one unit, with complete contracts and f32 outputs.
Fit fit(std::span<const Case> cases, int64_t effort = kFullEffort);

// Whether the unit gives every bit of their outputs.
bool replays(const Unit& unit, std::span<const Case> cases);

}  // namespace fp8check
