// Loops over plain arrays, on the CPU's widest vectors and the calling thread.
#pragma once

#include "fast/eigen_product.h"

namespace fp8check::fast {

// The terms are added in any order.
void compute(const Product<float>& product);
void compute(const Product<double>& product);

// c[i * n + j] = the least over l of a[i * k + l] + b[l * n + j], and at most `most`. n is a
// multiple of kLeastSumColumns.
constexpr int64_t kLeastSumColumns = 64;
void least_sums(const Product<int16_t>& operands, int16_t most);

// z[i] = fma(x[i], y[i], z[i]).
void fused_multiply_add(const float* x, const float* y, float* z, int64_t count);

}  // namespace fp8check::fast
