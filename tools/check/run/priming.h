// Other data for a case's shape, so that a kernel which keeps something from one call for the next
// keeps the wrong thing.
#pragma once

#include "fp8check/case.h"

namespace fp8check {

// Inputs as valid as these: the first is negated, so are the odd rows of the others, and f32 scales
// are halved. No magnitude moves, since a probe puts large values only where every right kernel can
// take them. Indices, lengths and tensors with no negative value, such as routing weights, stay.
Case priming_inputs(Case priming);

}  // namespace fp8check
