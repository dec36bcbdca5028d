#include <fmt/format.h>

#include <cmath>

#include "fast/outputs.h"
#include "gemm/bound.h"
#include "ops/gemm/judge.h"

namespace fp8check {
namespace {

// The first NaN or Inf in a row of an operand; empty if there is none.
std::string non_finite_in(const Gemm& gemm, const Operand& operand, char name, int64_t row) {
  for (int64_t k = 0; k < gemm.k(); ++k) {
    const double value = operand.codes.value(row * gemm.k() + k);
    const float scale = operand.scale(row, gemm.group_at(k));
    if (!std::isfinite(value)) return fmt::format("{}[{},{}] is {}", name, row, k, value);
    if (!std::isfinite(scale)) {
      return fmt::format("the scale of {}[{},{}] is {}", name, row, k, scale);
    }
  }
  return "";
}

// What lets an element be NaN or Inf; empty if nothing does.
std::string cause_of(const Gemm& gemm, int64_t row, int64_t column) {
  for (const std::string& found :
       {non_finite_in(gemm, gemm.a, 'a', row), non_finite_in(gemm, gemm.b, 'b', column)}) {
    if (!found.empty()) return found;
  }
  if (!gemm.bias.empty() && !std::isfinite(gemm.bias[column])) {
    return fmt::format("bias[{}] is {}", column, gemm.bias[column]);
  }
  const Estimate exact = estimate(gemm, row, column);
  const auto overflows = [&](double sum) {
    return !std::isfinite(decode(gemm.contract.out, output_code(gemm, column, sum)));
  };
  if (!overflows(exact.sum) && std::isinf(exact.narrow)) {
    return fmt::format("a product of scales or a partial sum can overflow {}",
                       name_of(gemm.contract.partials));
  }
  if (!overflows(exact.sum + std::copysign(exact.narrow, exact.sum))) return "";
  return fmt::format("its sum, {:.6g}, overflows {}", exact.sum, name_of(gemm.contract.out));
}

}  // namespace

std::string origin_of_non_finite(const GemmOutput& output) {
  const auto [count, first] = fast::non_finite_in(output.out);
  if (count == 0) return "";
  const int64_t row = first / output.gemm.n();
  const int64_t column = first % output.gemm.n();
  const std::string cause = cause_of(output.gemm, row, column);
  return fmt::format("{} outputs are NaN or Inf; the first, out[{},{}], {}", count, row, column,
                     cause.empty()
                         ? "arose inside the kernel: its inputs are finite, and nothing overflows"
                         : "arose because " + cause);
}

}  // namespace fp8check
