// Checking the reference's mixture of experts against exact arithmetic.
#pragma once

#include "fp8check/case.h"

namespace fp8check {

// Whether `out` is what each token gets, one expert at a time. The inputs are finite.
bool moe_agrees_with_oracle(const Case& computed);

}  // namespace fp8check
