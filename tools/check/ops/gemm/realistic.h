// Inputs like a model's.
#pragma once

#include "gemm.h"
#include "io/checkpoint.h"
#include "ops/gemm/probes.h"
#include "random.h"

namespace fp8check {

// Bell-shaped f32 values. Rows differ in size, and one channel in 64 is up to `outlier` times
// larger than the rest.
Tensor random_matrix(int64_t rows, int64_t k, double size, double outlier, Random random);

// Fills a blank Gemm with quantized activations that have outlier channels. The weights are the
// first rows and columns of `weight`, or are random if it is null.
void fill_realistically(Gemm& gemm, ScaleKind scales, const Weight* weight, Random random);

// The same with lesser activations, beside two of the largest products in every 32, which cancel.
// A narrow unit then cuts much from each term, so that a few outputs tell it from a wide one.
void fill_to_show_the_unit(Gemm& gemm, ScaleKind scales, Random random);

}  // namespace fp8check
