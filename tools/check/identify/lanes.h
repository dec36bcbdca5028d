// Whether operands, scales and results sit in the lanes where a kernel of `mma` puts them.
#pragma once

#include <string>

#include "fp8check/check.h"

namespace fp8check {

// Runs sums of one term, which every unit gets right. Returns the first thing that is misplaced,
// or nothing. Throws Unavailable if the kernel does not run.
std::string misplaced_lanes(Subject& subject, const Case& contract, const Supports& supports);

}  // namespace fp8check
