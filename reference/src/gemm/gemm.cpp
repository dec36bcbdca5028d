#include "gemm/gemm.h"

#include "numerics/exact_sum.h"
#include "numerics/format_traits.h"

namespace fp8check {

uint32_t output_code(const Gemm& gemm, int64_t column, double sum, Rounding rounding) {
  const Dtype out = gemm.contract.out;
  const uint32_t code = encode(out, sum, rounding, Overflow::ieee);
  if (gemm.bias.empty() || !gemm.contract.bias_after_round) return code;
  return nearest_code(out, static_cast<float>(decode(out, code)) + gemm.bias[column]);
}

double exact_sum(const Gemm& gemm, int64_t row, int64_t column) {
  ExactSum sum;
  for (int64_t k = 0; k < gemm.k(); ++k) {
    const int64_t group = gemm.group_at(k);
    sum.add_product(gemm.a.codes.value(row * gemm.k() + k) * gemm.a.scale(row, group),
                    gemm.b.codes.value(column * gemm.k() + k) * gemm.b.scale(column, group));
  }
  if (!gemm.bias.empty() && !gemm.contract.bias_after_round) sum.add(gemm.bias[column]);
  return sum.value();
}

}  // namespace fp8check
