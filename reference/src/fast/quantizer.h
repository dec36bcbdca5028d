// Quantization, vectorised and threaded, with the scalar model's bits. `x` is contiguous, and f32,
// bf16 or f16.
#pragma once

#include "quant/quantize.h"

namespace fp8check::fast {

std::vector<Amax> block_amaxes(const Tensor& x, const Blocks& blocks);

// The codes of one row, with one scaling for each block of the matrix.
void cast_row(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks,
              const std::vector<Scaling>& scalings, int64_t row, uint8_t* codes);

Tensor cast(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks,
            const std::vector<Scaling>& scalings);

Operand quantize(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks);

}  // namespace fp8check::fast
