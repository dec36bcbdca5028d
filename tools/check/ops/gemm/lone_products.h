// Sums of one product, which narrow partials cannot spoil.
#pragma once

#include "gemm/gemm.h"

namespace fp8check {

inline bool has_slices_like_output(const GemmContract& contract) {
  return contract.partials != Dtype::f32 && contract.partials == contract.out;
}

// Whether the partials are narrow, but every output is still rounded just once. That is so if it is
// one product with one scale that is no power of two, and slices are rounded as the output is. The
// other slices are zero, and a later rounding changes nothing. For this, one operand has at most
// one non-zero code in each row, and the sum has no bias. The product of two codes must fit the
// partials, and no output may be subnormal.
bool rounds_lone_products(const Gemm& gemm);

}  // namespace fp8check
