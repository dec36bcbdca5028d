#include "quantize.h"

#include <cmath>

#include "fast/parallel.h"
#include "format_traits.h"

namespace fp8check {

Operand quantize(const Tensor& x, Dtype dtype, int64_t block_rows, int64_t block_columns) {
  const int64_t rows = x.shape()[0];
  const int64_t k = x.shape()[1];
  Operand result{Tensor(dtype, x.shape()), {}, block_rows, ceil_div(k, block_columns)};
  result.scales.resize(ceil_div(rows, block_rows) * result.groups);
  fast::parallel_for(std::ssize(result.scales), [&](int64_t block) {
    const int64_t top = block / result.groups * block_rows;
    const int64_t left = block % result.groups * block_columns;
    const auto for_each = [&](const auto& visit) {
      for (int64_t i = top; i < std::min(top + block_rows, rows); ++i) {
        for (int64_t j = left; j < std::min(left + block_columns, k); ++j) {
          visit(i * k + j, static_cast<float>(x.value(i * k + j)));
        }
      }
    };
    float amax = 1e-10F;
    for_each([&](int64_t /*index*/, float value) { amax = std::max(amax, std::abs(value)); });
    const float scale = result.scales[block] = amax / static_cast<float>(largest(dtype));
    for_each([&](int64_t index, float value) {
      result.codes.set_code(
          index, encode(dtype, value / scale, Rounding::nearest_even, Overflow::saturate));
    });
  });
  return result;
}

}  // namespace fp8check
