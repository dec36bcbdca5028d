// Inputs like a model's.
#pragma once

#include "core/checkpoint.h"
#include "gemm/gemm.h"
#include "numerics/random.h"
#include "ops/gemm/probes/exact.h"

namespace fp8check {

// Fills a blank Gemm with quantized activations that have outlier channels. The weights are the
// first rows and columns of `weight`, or are random if it is null.
void fill_realistically(Gemm& gemm, ScaleKind scales, const Weight* weight, Random random);

// The same with lesser activations, beside two of the largest products in every 32, which cancel.
// A narrow unit then cuts much from each term, so that a few outputs tell it from a wide one.
void fill_to_show_the_unit(Gemm& gemm, ScaleKind scales, Random random);

}  // namespace fp8check
