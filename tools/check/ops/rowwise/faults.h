// RMSNorm and SiLU-mul in plain f32, right and wrong.
#pragma once

#include "faults/fault.h"
#include "numerics/format_traits.h"
#include "ops/quant/cpu_kernel.h"
#include "ops/rowwise/operation.h"

namespace fp8check {

// The factors f and w of each value of one row, as a kernel in plain f32 has them.
using RowFactors =
    std::function<std::vector<std::pair<float, float>>(const Case&, const RowForm&, int64_t row)>;

struct RowKernel {
  RowFactors factors;
  Rounding rounding = Rounding::nearest_even;  // of the product
  RowForm form{};
  std::optional<QuantKernel> quantizer{};

  void run(Case& filled) const;
};

inline float rounded(Dtype dtype, float x) {
  return dtype == Dtype::f32 ? x : static_cast<float>(round_to(dtype, x));
}

// For each operation: the plainest factors, those of a random right kernel, and the wrong ones.
RowFactors plain_norm();
RowFactors random_norm(Random& random, std::string& description);
Faults<RowKernel> norm_faults(const Case& contract);

RowFactors plain_silu();
RowFactors random_silu(const RowForm& form, Random& random, std::string& description);
Faults<RowKernel> silu_faults(const Case& contract);

inline RowFactors plain_factors(const Case& contract) {
  return contract.kernel == "rmsnorm" ? plain_norm() : plain_silu();
}

// With those of the last rounding.
Faults<RowKernel> row_faults(const Case& contract);

void diagnose_rows(const Case& failed, Verdict& verdict);

}  // namespace fp8check
