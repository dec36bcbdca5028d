#pragma once

#include <bit>

#include "units/unit.h"

namespace fp8check::fast {

// Rows of contiguous codes.
struct Panel {
  Row first;
  int64_t rows;
  int64_t stride;            // bytes from one row to the next
  int64_t scale_stride = 0;  // likewise, for first.scales

  // At most `count` rows from `row` on, starting at k. With scales, k is the start of a block.
  [[nodiscard]] Panel part(int64_t row, int64_t count, int64_t k) const;
};

// The scalar model on row i of a and row j of b.
inline float scalar_dot(const Unit& unit, const Panel& a, const Panel& b, int64_t i, int64_t j,
                        int64_t k, float c) {
  return std::bit_cast<float>(dot(unit, a.part(i, 1, 0).first, b.part(j, 1, 0).first, k, Dtype::f32,
                                  std::bit_cast<uint32_t>(c)));
}

// c[i * b.rows + j] = dot(unit, row i of a, row j of b, k, f32, c[i * b.rows + j]), with the same
// bits, on the calling thread. The unit is a floating-point one.
void multiply(const Unit& unit, const Panel& a, const Panel& b, int64_t k, float* c);

}  // namespace fp8check::fast
