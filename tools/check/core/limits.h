#pragma once

#include "fp8check/case.h"

namespace fp8check {

// Throws Error if a case from a file asks for memory or work out of all proportion to its own size:
// see docs/cases.md#limits-on-case-files. What is merely malformed is left to be refused by what
// uses it.
void check_limits(const Case& loaded);

}  // namespace fp8check
