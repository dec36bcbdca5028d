#include "gemm/gemm.h"

#include "numerics/exact_sum.h"
#include "numerics/format_traits.h"

namespace fp8check {

bool Gemm::result_scale_rounds() const {
  return result_scale && lowest_bit_of(*result_scale) != exponent_of(*result_scale);
}

uint32_t output_code(const Gemm& gemm, int64_t column, double sum,
                     std::optional<Rounding> rounding) {
  const GemmContract& contract = gemm.contract;
  const Dtype out = contract.out;
  const uint32_t code =
      encode(out, gemm.scaled(sum), rounding.value_or(contract.rounding), contract.overflow);
  if (gemm.bias.empty() || !contract.bias_after_round) return code;
  return encode(out, static_cast<float>(decode(out, code)) + gemm.bias[column],
                contract.bias_rounding, contract.overflow);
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
