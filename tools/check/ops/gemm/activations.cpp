#include "ops/gemm/activations.h"

#include "numerics/format_traits.h"

namespace fp8check {

Tensor tied_activations(Dtype dtype, const Quantizer& quantizer, const Shape& shape, int64_t group,
                        int64_t anchor, Random random) {
  const Dtype out = quantizer.out();
  const int64_t top = nearest_code(out, quantizer.range());
  Tensor x(dtype, shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t code = random.below(top);
    const double tie = (decode(out, code) + decode(out, code + 1)) / 2;
    const bool anchors = i % shape.back() % group == anchor;
    x.set_value(i, kTieScale * (anchors ? quantizer.range() : random.sign() * tie));
    const int side = random.between(-1, 2) % 2;
    if (!anchors && x.value(i) != 0) x.set_code(i, x.code(i) + side);
  }
  return x;
}

}  // namespace fp8check
