// Other data for a case's shape, so that a kernel which keeps something from one call for the next
// keeps the wrong thing.
#pragma once

#include "fp8check/case.h"

namespace fp8check {

// Inputs as valid as these: each finite value moves on by one place, and f32 scales are halved.
// Indices and lengths stay.
Case decoy_of(Case decoy);

}  // namespace fp8check
