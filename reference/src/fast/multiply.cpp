#include "fast/multiply.h"

#include <bit>

namespace fp8check::fast {
namespace {

Row row_of(const Panel& panel, int64_t i) {
  return {panel.first.dtype, panel.first.codes + i * panel.stride,
          panel.first.scales == nullptr ? nullptr : panel.first.scales + i * panel.scale_stride};
}

}  // namespace

void multiply(const Unit& unit, const Panel& a, const Panel& b, int64_t k, float* c) {
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.rows; ++j, ++c) {
      *c = std::bit_cast<float>(
          dot(unit, row_of(a, i), row_of(b, j), k, Dtype::f32, std::bit_cast<uint32_t>(*c)));
    }
  }
}

}  // namespace fp8check::fast
