// Inputs like a model's.
#pragma once

#include "gemm.h"
#include "io/checkpoint.h"
#include "ops/gemm/probes.h"
#include "random.h"

namespace fp8check {

// Fills a blank Gemm with quantized activations that have outlier channels. The weights are the
// first rows and columns of `weight`, or are random if it is null.
void fill_realistically(Gemm& gemm, ScaleKind scales, const Weight* weight, Random random);

}  // namespace fp8check
