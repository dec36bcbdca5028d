// The scalar models of a Gemm, for a whole tile on the calling thread. Results are row-major.
#pragma once

#include <optional>
#include <vector>

#include "fast/dense.h"
#include "fast/parallel.h"
#include "gemm/bound.h"
#include "gemm/schedule.h"

namespace fp8check::fast {

// replay(), with the same bits, but for a NaN's sign and payload.
std::vector<float> replay(const Gemm& gemm, const Schedule& schedule, const Tile& tile);

// estimate(). The sums may differ from the scalar model's by their `error`, and the limits may be
// larger by a few parts in 100,000. For e4m3 operands on x86, all have its bits.
std::vector<Estimate> estimate(const Gemm& gemm, const Tile& tile);

// The exact sums, if is_exact() holds for every element.
std::optional<std::vector<double>> certified_sums(const Gemm& gemm, const Tile& tile);

// Each row of `a` with each row of `b`, in f64. Both are contiguous codes, with at least one
// column. A row of `to` must have room for a multiple of 16.
void dot_products(const Tensor& a, const Tensor& b, Strided<double> to);

}  // namespace fp8check::fast
