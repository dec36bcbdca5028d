// Data that shows the faults of the quantizer in a kernel that takes unquantized activations.
#pragma once

#include "numerics/random.h"
#include "quant/quantize.h"

namespace fp8check {

// Values that lie on or beside a tie of the codes, once they are divided by kTieScale. The element
// at `anchor` in each `group` of a row makes that the scale. Its reciprocal is far from an f32.
constexpr double kTieScale = 0.875;
Tensor tied_activations(Dtype dtype, const Quantizer& quantizer, const Shape& shape, int64_t group,
                        int64_t anchor, Random random);

}  // namespace fp8check
