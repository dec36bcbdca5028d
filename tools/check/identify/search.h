#pragma once

#include "identify/observations.h"

namespace fp8check {

// The search's patience, in products that it may multiply. It is a count, and no time, so that the
// same files give the same profile on every machine.
constexpr int64_t kFullEffort = 600'000'000;

// The plainest member of the family that gives the value of every observation, or else the nearest
// that was found. It starts from an exact sum, and knows nothing of any GPU. The signs
// of zeros and the bits of NaNs play no part.
ParametricUnit search(const Observations& seen, int64_t effort);

}  // namespace fp8check
