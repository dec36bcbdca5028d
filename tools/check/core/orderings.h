// Limits that keep one dimension within another, as --supports Sq=1..Sk does.
#pragma once

#include "fp8check/case.h"
#include "numerics/names.h"

namespace fp8check {

// Two axes of a shape.
struct Ordering {
  size_t lesser, greater;

  [[nodiscard]] bool holds_for(const Shape& shape) const { return shape[lesser] <= shape[greater]; }
};

// Those that the limits set among these dimensions.
std::vector<Ordering> orderings_in(const Names& dimensions, const Supports& supports);

// Whether a shape keeps them all. It may lack the first dimensions.
bool keeps_orderings(const Shape& shape, Names dimensions, const Supports& supports);

// The limits with what follows from them: under Sq=16..Sk and Sk=1..512, Sk starts at 16 and Sq
// ends at 512.
Supports with_implied_limits(Supports supports, const Names& dimensions);

// Throws Error if the limits form a circle, or no shape keeps them.
void check_orderings(const Supports& supports, const Names& dimensions);

}  // namespace fp8check
