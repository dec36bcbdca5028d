#include "ops/gemm/lone_products.h"

#include <array>
#include <cmath>
#include <utility>

#include "gemm/bound.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

bool has_one_code_in_each_row(const Operand& operand) {
  const int64_t k = operand.codes.shape()[1];
  for (int64_t row = 0; row < operand.codes.shape()[0]; ++row) {
    int found = 0;
    for (int64_t i = row * k; i < (row + 1) * k; ++i) {
      if (operand.codes.value(i) != 0 && ++found > 1) return false;
    }
  }
  return true;
}

// Of the finite numbers other than zero.
struct Extremes {
  double least = INFINITY;
  double most_significand = 1;  // as an odd integer

  void add(double x) {
    if (x == 0 || !std::isfinite(x)) return;
    least = std::min(least, std::abs(x));
    most_significand = std::max(most_significand, std::abs(x) / pow2(lowest_bit_of(x)));
  }
};

Extremes extremes_of(const std::vector<float>& scales) {
  Extremes found;
  for (const float scale : scales) found.add(scale);
  return found;
}

Extremes extremes_of(const Tensor& bytes) {
  std::array<bool, 256> seen{};
  Extremes found;
  for (int64_t i = 0; i < bytes.size(); ++i) {
    if (!std::exchange(seen[bytes.code(i) & 0xFF], true)) found.add(bytes.value(i));
  }
  return found;
}

}  // namespace

bool rounds_lone_products(const Gemm& gemm) {
  if (!has_slices_like_output(gemm.contract)) return false;
  if (size_of(gemm.a.codes.dtype()) != 1 || size_of(gemm.b.codes.dtype()) != 1) return false;
  for (int64_t column = 0; column < gemm.n(); ++column) {
    if (bias_in_sum(gemm, column) != 0) return false;
  }
  const Extremes a_scale = extremes_of(gemm.a.scales);
  const Extremes b_scale = extremes_of(gemm.b.scales);
  if (a_scale.most_significand > 1 && b_scale.most_significand > 1) return false;
  if (!has_one_code_in_each_row(gemm.a) && !has_one_code_in_each_row(gemm.b)) return false;
  // A slice may be rounded before it is scaled, and a subnormal one may be flushed.
  const Extremes a = extremes_of(gemm.a.codes);
  const Extremes b = extremes_of(gemm.b.codes);
  const Format& format = format_of(gemm.contract.partials);
  return a.most_significand * b.most_significand < pow2(format.fraction_bits + 1) &&
         a.least * b.least * a_scale.least * b_scale.least >= pow2(format.min_exponent());
}

}  // namespace fp8check
