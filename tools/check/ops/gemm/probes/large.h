// A large case is a small one whose rows repeat, so that its answer costs about as much as its
// tensors. The judge is not told: it finds the repeats in the data.
#pragma once

#include "ops/gemm/operation.h"

namespace fp8check {

// Fills a blank Gemm, and may add notes to its case.
using GemmFill = std::function<void(Gemm&, Case&, Random)>;

// Realistic data repeats only in far larger cases, and from more rows.
enum class Data : uint8_t { exact, realistic };

// The shape [B,]M,N,K that a probe is made at: this one, or else one with fewer rows and all of K.
Shape core_shape(Shape shape, const ScaleBlocks& blocks, Data data);

// Adds the input tensors of this shape to a case. `fill` gets a Gemm of the core_shape(), and every
// stretch of the case's rows is the core's, shuffled anew. With exact data each stretch also has
// its own power of two in its scales, as far as f32 has the range to keep it exact.
void fill_from_core(const GemmOperation& operation, const Shape& shape, Data data,
                    const GemmFill& fill, Random random, Case& made);

}  // namespace fp8check
