#include "ops/gemm/realistic.h"

#include "fast/parallel.h"
#include "format_traits.h"
#include "quantize.h"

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

// Takes a weight's own codes and scales, if it is quantized as the Gemm is.
bool adopt(Gemm& gemm, ScaleKind scales, const Weight& weight) {
  Operand& b = gemm.b;
  const auto same_block = [&](int axis, int64_t block) {
    return std::min(block, weight.values.shape()[axis]) == weight.block(axis);
  };
  if (scales == ScaleKind::none || weight.values.dtype() != b.codes.dtype() || !weight.scales ||
      !same_block(0, b.rows_per_scale) || !same_block(1, gemm.group)) {
    return false;
  }
  for (int64_t i = 0; i < std::ssize(b.scales); ++i) {
    const int64_t stored = i / b.groups * weight.scales->shape()[1] + i % b.groups;
    b.scales[i] = static_cast<float>(weight.scales->value(stored));
    if (scales == ScaleKind::e8m0 && round_to(Dtype::e8m0, b.scales[i]) != b.scales[i])
      return false;
  }
  b.codes =
      weight.values.view(b.codes.dtype(), b.codes.shape(), 0, weight.values.strides()).contiguous();
  return true;
}

}  // namespace

Tensor random_matrix(int64_t rows, int64_t k, double size, double outlier, Random random) {
  std::vector<double> gains(k);
  for (double& gain : gains) gain = random.below(64) == 0 ? 1 + outlier * random.uniform() : 1;
  Tensor matrix(Dtype::f32, {rows, k});
  fast::parallel_for(rows, [&](int64_t row) {
    Random own = random.fork(row);
    const double row_size = size * (0.5 + own.uniform());
    for (int64_t j = 0; j < k; ++j) {
      const auto value = static_cast<float>(own.normal() * gains[j] * row_size);
      matrix.set_code(row * k + j, std::bit_cast<uint32_t>(value));
    }
  });
  return matrix;
}

void fill_realistically(Gemm& gemm, ScaleKind scales, const Weight* weight, Random random) {
  quantize_into(gemm, scales, gemm.a, random_matrix(gemm.m(), gemm.k(), 1, 20, random.fork(0)));
  if (weight == nullptr) {
    quantize_into(gemm, scales, gemm.b, random_matrix(gemm.n(), gemm.k(), 0.02, 2, random.fork(1)));
  } else if (!adopt(gemm, scales, *weight)) {
    quantize_into(gemm, scales, gemm.b, weight->dequantized(gemm.n(), gemm.k()));
  }
  for (float& bias : gemm.bias) {
    bias = static_cast<float>(round_to(gemm.contract.out, random.normal()));
  }
}

}  // namespace fp8check
