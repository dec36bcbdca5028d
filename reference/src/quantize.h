// Dynamic quantization with one scale for each block of a matrix: real = code * scale.
#pragma once

#include "gemm.h"

namespace fp8check {

// For each block of `x` [rows, K], in f32: scale = max(amax, 1e-10) / largest(dtype), and each code
// is x / scale, saturated. Blocks at the edges are partial. 1x128 blocks are activation groups.
Operand quantize(const Tensor& x, Dtype dtype, int64_t block_rows, int64_t block_columns);

}  // namespace fp8check
