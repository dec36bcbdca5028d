// Inputs that show how a floating-point matrix unit rounds.
#pragma once

#include "fp8check/case.h"
#include "numerics/random.h"

namespace fp8check {

enum class Design : uint8_t {
  sparse,   // a few products, so that each result shows one or two cuts
  crowded,  // many small products beside a few large ones
  extremes  // sparse, with overflow, underflow, signed zeros, and if allowed NaN and Inf
};

// Adds the inputs, for an M x N x K, to a case that has a complete contract.
void fill_design(Case& made, const Shape& shape, Design design, bool non_finite, Random random);

}  // namespace fp8check
