// Fitting a unit to some dot products, and confirming it on the others.
#pragma once

#include <span>
#include <string>

#include "identify/observations.h"
#include "numerics/names.h"

namespace fp8check {

// The search's patience, in products that it may multiply. It is a count, and no time, so that the
// same files give the same profile on every machine.
constexpr int64_t kFullEffort = 600'000'000;

constexpr int64_t kLeastConfirmations = 100'000;

struct UnitFit {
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
UnitFit fit(std::span<const Case> cases, int64_t effort = kFullEffort);

// Whether the unit gives every bit of their outputs.
bool replays(const Unit& unit, std::span<const Case> cases);

// The plainest member of the family that gives the value of every observation, or else the nearest
// that was found. It starts from an exact sum, and knows nothing of any GPU. The signs
// of zeros and the bits of NaNs play no part.
ParametricUnit search(const Observations& seen, int64_t effort);

}  // namespace fp8check
