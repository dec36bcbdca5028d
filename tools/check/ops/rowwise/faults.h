// RMSNorm and SiLU-mul in plain f32, right and wrong.
#pragma once

#include "ops/quant/faults.h"
#include "ops/rowwise/operation.h"

namespace fp8check {

// The factors f and w of each value of one row, as a kernel in plain f32 has them.
using Factors = std::vector<std::pair<float, float>>;
using RowFactors = std::function<Factors(const RowCase&, const RowForm&, int64_t row)>;

struct RowKernel {
  RowFactors factors;
  Rounding rounding = Rounding::nearest_even;  // of the product
  RowForm form{};
  std::optional<QuantKernel> quantizer{};

  void run(Case& filled) const;
};

// The plainest factors, and those of a random right kernel.
RowFactors plain_factors(const RowCase& contract);
RowFactors right_factors(const RowCase& contract, Random& random, std::string& description);

Faults<RowKernel> row_faults(const RowCase& contract);

void diagnose_rows(const Case& failed, Verdict& verdict);

}  // namespace fp8check
