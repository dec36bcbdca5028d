// Right kernels, and where to test wrong ones, for any operation that is a GEMM underneath.
#pragma once

#include "faults/model.h"
#include "ops/gemm/faults.h"

namespace fp8check {

// A right kernel for a complete contract. Its unit is one that the arch may have.
GemmKernel random_gemm_kernel(const Case& contract, Random random);

// The same, drawn from more than GemmKernel can do. It has no request.
CpuKernel random_right_gemm(const Case& contract, Random random);

// A small ragged shape [B,]M,N,K, which is sometimes long in K.
Shape draw_gemm_shape(bool batched, int64_t n_multiple, int64_t k_multiple, Random& random);

// Each fault everywhere, and in one tile or batch entry. With several shapes, it is on only for the
// M of the last, and the others are there to be right.
MutantConfig gemm_config(const std::string& arch, const std::vector<Shape>& shapes,
                         const Keys& keys = {}, const Names& only = {},
                         const std::vector<Exclusion>& except = {});

}  // namespace fp8check
