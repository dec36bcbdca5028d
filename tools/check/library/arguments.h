// Turning what the callers of fp8check/numerics.h hold into what the operations take.
#pragma once

#include "fp8check/numerics.h"

namespace fp8check::numerics {

// The same values in another format. Throws an Error that names the first value that would change,
// and ends with `advice`.
Tensor exactly_as(Dtype dtype, const Tensor& x, std::string_view name, std::string_view advice);

// f64 and whole numbers rounded to f32, and any other tensor as it is.
Tensor at_most_f32(const Tensor& x);

// Scales with uint8 read as e8m0. Throws Error for int32, which holds packed scales.
Tensor as_scales(const Tensor& scales, std::string_view name);

}  // namespace fp8check::numerics
