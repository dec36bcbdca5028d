// Judging once the rows of an output that are equal, and whose inputs are too.
#pragma once

#include <span>

#include "judge/comparison.h"

namespace fp8check {

// Adds each of these rows, which hold the same bytes and may hold the same codes, and notes their
// limits. It is thread-safe. Returns whether they are right.
bool compare_equal_rows(Comparison& whole, std::span<const int64_t> rows,
                        std::span<const AllowedCodes> allowed);

}  // namespace fp8check
