#pragma once

#include "fp8check/case.h"

namespace fp8check {

// Runs the reference on views of a call's tensors, of an operation with a paged cache. It touches
// only the two ends of a large pool, where the checker puts a case's blocks. Unless `wrap` is 0,
// block ids are taken modulo it.
void run_at_ends_of_pool(const Case& views, int64_t wrap);

}  // namespace fp8check
