// encode(), decode() and ulp_distance() on whole tensors, vectorised and threaded, with the scalar
// functions' results. Every tensor is contiguous.
#pragma once

#include <functional>

#include "fp8check/tensor.h"

namespace fp8check::fast {

// Gives each element the code that `model` gives its value. The model is encode() with this
// rounding, or differs from that only for NaN, Inf and overflow, as convert instructions do.
Tensor cast(const Tensor& x, Dtype to, Rounding rounding,
            const std::function<uint32_t(double)>& model);

// The values of a tensor, as f64.
Tensor decoded(const Tensor& x);

// For two tensors of one dtype and shape, as f64.
Tensor ulp_distances(const Tensor& first, const Tensor& second);

}  // namespace fp8check::fast
