// Inputs that pass through a quantizer, as a model's do.
#include <algorithm>

#include "core/contract.h"
#include "core/random_data.h"
#include "numerics/format_traits.h"
#include "ops/gemm/probes.h"

namespace fp8check {
namespace {

void quantize_into(const Gemm& gemm, ScaleKind scales, Operand& operand, const Tensor& real) {
  if (scales == ScaleKind::none) {
    for (int64_t i = 0; i < real.size(); ++i) operand.codes.set_value(i, real.value(i));
  } else {
    operand = quantize(real, operand.codes.dtype(), operand.rows_per_scale, gemm.group,
                       scales == ScaleKind::e8m0);
  }
}

// Takes a weight's own codes and scales, if none of the Gemm's blocks straddles two of its own. As
// vLLM and SGLang load e4m3fn for e4m3fnuz, the bits stay, -0 becomes 0, and the scales double.
bool adopt(Gemm& gemm, ScaleKind scales, const Weight& weight) {
  Operand& b = gemm.b;
  const Shape block{b.rows_per_scale, b.groups > 1 ? gemm.group : gemm.k()};
  const auto fits = [&](int axis) {
    return weight.block[axis] >= b.codes.shape()[axis] || weight.block[axis] % block[axis] == 0;
  };
  const bool relabels =
      weight.values.dtype() == Dtype::e4m3fn && b.codes.dtype() == Dtype::e4m3fnuz;
  if (scales == ScaleKind::none || !weight.scales || !fits(0) || !fits(1) ||
      (weight.values.dtype() != b.codes.dtype() && !relabels)) {
    return false;
  }
  const double factor = relabels ? 2 : 1;
  for (int64_t i = 0; i < std::ssize(b.scales); ++i) {
    b.scales[i] = static_cast<float>(
        factor * weight.scale_at(i / b.groups * block[0], i % b.groups * block[1]));
    if (scales == ScaleKind::e8m0 && round_to(Dtype::e8m0, b.scales[i]) != b.scales[i])
      return false;
  }
  b.codes = Tensor(b.codes.dtype(), b.codes.shape());
  for (int64_t row = 0; row < gemm.n(); ++row) {
    const std::byte* from = weight.values.data() + row * weight.values.strides()[0];
    std::replace_copy(from, from + gemm.k(), b.codes.data() + row * gemm.k(), std::byte{0x80},
                      relabels ? std::byte{0} : std::byte{0x80});
  }
  // The activations fill their format's range, as those that the scale was calibrated on did.
  if (weight.input_scale && scales == ScaleKind::any && gemm.a.scales.size() == 1) {
    gemm.a.scales[0] = static_cast<float>(factor * weight.input_scale->value(0));
  }
  return true;
}

}  // namespace

void fill_realistically(Gemm& gemm, ScaleKind scales, const Weight* weight, Random random) {
  quantize_into(gemm, scales, gemm.a, random_matrix(gemm.m(), gemm.k(), 1, 20, random.fork(0)));
  if (weight == nullptr) {
    quantize_into(gemm, scales, gemm.b, random_matrix(gemm.n(), gemm.k(), 0.02, 2, random.fork(1)));
  } else if (!adopt(gemm, scales, *weight)) {
    quantize_into(gemm, scales, gemm.b, weight->dequantized(gemm.n(), gemm.k()));
  }
  for (float& bias : gemm.bias) {
    bias = static_cast<float>(round_to(bias_dtype(gemm.contract), random.normal()));
  }
}

void fill_to_show_the_unit(Gemm& gemm, ScaleKind scales, Random random) {
  fill_realistically(gemm, scales, nullptr, random);
  std::ranges::fill(gemm.bias, 0);
  Tensor& a = gemm.a.codes;
  for (int64_t i = 0; i < a.size(); ++i) a.set_value(i, a.value(i) / 256);
  for (Tensor* codes : {&a, &gemm.b.codes}) {
    const double top = largest(codes->dtype());
    for (int64_t row = 0; row < codes->size(); row += gemm.k()) {
      for (int64_t k = 0; k + 2 < gemm.k(); k += 32) {
        codes->set_value(row + k, top);
        codes->set_value(row + k + 1, codes == &a ? top : -top);
      }
    }
  }
}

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
