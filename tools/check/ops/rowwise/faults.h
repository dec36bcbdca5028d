// RMSNorm and SiLU-mul in plain f32, right and wrong.
#pragma once

#include "faults/mutant.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/operation.h"

namespace fp8check {

// The factors f and w of each value of one row, as a kernel in plain f32 has them.
using RowKernel =
    std::function<std::vector<std::pair<float, float>>(const Case&, const RowForm&, int64_t row)>;

// Mutants and diagnoses share these. A right kernel has no kind.
struct RowFault {
  std::string kind, how;
  RowKernel factors;
  Rounding rounding = Rounding::nearest_even;  // of the product
};

inline float rounded(Dtype dtype, float x) {
  return dtype == Dtype::f32 ? x : static_cast<float>(round_to(dtype, x));
}

RowKernel plain_norm();
RowFault random_norm(Random& random);
std::vector<RowFault> norm_faults(const Case& contract);

RowKernel plain_silu();
RowFault random_silu(const RowForm& form, Random& random);
std::vector<RowFault> silu_faults(const Case& contract);

inline RowKernel plain_row_kernel(const Case& contract) {
  return contract.kernel == "rmsnorm" ? plain_norm() : plain_silu();
}

// With those of the last rounding.
std::vector<RowFault> row_faults(const Case& contract);

void diagnose_rows(const Case& failed, Verdict& verdict);

}  // namespace fp8check
