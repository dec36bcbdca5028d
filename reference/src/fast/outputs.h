// output_code() along a row of a Gemm's output. Only f32, bf16 and f16 are vectorised.
#pragma once

#include <span>
#include <vector>

#include "gemm/gemm.h"

namespace fp8check::fast {

// Stores the code of each sums[j] * factor, from `column` on. Every NaN gets the same code.
void store_outputs(const Gemm& gemm, int64_t column, std::span<const float> sums, float factor,
                   std::byte* codes);

// The j at which `codes` is over 0 ULP from the code of sums[j] * factor.
std::vector<int64_t> differences(const Gemm& gemm, int64_t column, std::span<const float> sums,
                                 float factor, const std::byte* codes);

// The elements of a contiguous tensor that are NaN or Inf, on all threads.
struct NonFinite {
  int64_t count = 0;
  int64_t first = 0;
};
NonFinite non_finite_in(const Tensor& outputs);

}  // namespace fp8check::fast
