#include "core/mma_operands.h"

#include <cstring>

#include "core/contract.h"
#include "fast/parallel.h"

namespace fp8check {
namespace {

const Tensor* scales_in(const Case& from, const std::string& name) {
  const auto found = from.tensors.find(name);
  return found == from.tensors.end() ? nullptr : &found->second;
}

Tensor folded_rows(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t length = tensor.shape().back();
  return tensor.view(tensor.dtype(), {count, length}, first * length * size_of(tensor.dtype()));
}

fast::Panel panel_of(const Tensor& codes, const Tensor* scales, int64_t first, int64_t count) {
  const int64_t stride = codes.shape().back() * size_of(codes.dtype());
  fast::Panel panel{{codes.dtype(), codes.data() + first * stride}, count, stride};
  if (scales != nullptr) {
    panel.scale_stride = scales->shape().back();
    panel.first.scales =
        reinterpret_cast<const uint8_t*>(scales->data()) + first * panel.scale_stride;
  }
  return panel;
}

Operand operand_of(const Tensor& codes, const Tensor* scales, int64_t first, int64_t count) {
  if (scales == nullptr || scales->size() == 0)
    return {folded_rows(codes, first, count), {1}, count};
  const int64_t groups = scales->shape().back();
  Operand operand{folded_rows(codes, first, count), {}, 1, groups};
  for (int64_t i = 0; i < count * groups; ++i) {
    operand.scales.push_back(static_cast<float>(scales->value(first * groups + i)));
  }
  return operand;
}

}  // namespace

bool is_scaled(const Case& contract) { return flag_key(contract, "scaled"); }

MmaOperands::MmaOperands(const Case& from)
    : a(from.tensors.at("a")),
      b(from.tensors.at("b")),
      c(from.tensors.at("c")),
      a_scale(scales_in(from, "a_scale")),
      b_scale(scales_in(from, "b_scale")),
      m(*(a.shape().end() - 2)),
      n(c.shape().back()),
      k(a.shape().back()),
      rows(n == 0 ? 0 : c.size() / n) {}

Tensor MmaOperands::row_of(const Tensor& tensor, int64_t row) {
  return folded_rows(tensor, row, 1);
}

fast::Panel MmaOperands::left(int64_t row, int64_t count) const {
  return panel_of(a, a_scale, row, count);
}

fast::Panel MmaOperands::right(int64_t row) const { return panel_of(b, b_scale, row / m * n, n); }

Gemm MmaOperands::as_gemm(int64_t row) const {
  Gemm gemm{operand_of(a, a_scale, row, 1),
            operand_of(b, b_scale, row / m * n, n),
            a_scale == nullptr ? k : kMxBlock,
            {},
            {Dtype::f32, false}};
  for (int64_t j = 0; j < n; ++j) gemm.bias.push_back(static_cast<float>(c.value(row * n + j)));
  return gemm;
}

Tensor chain(const MmaOperands& in, const Unit& unit) {
  Tensor out = Tensor::copy_of(in.c.dtype(), in.c.shape(), in.c.data());
  if (in.rows == 0) return out;
  constexpr int64_t kBand = 32;  // rows at a time
  const int64_t bands = ceil_div(in.m, kBand);
  fast::parallel_for(in.rows / in.m * bands, [&](int64_t band) {
    const int64_t row = band / bands * in.m + band % bands * kBand;
    const fast::Panel a = in.left(row, std::min(kBand, in.m - band % bands * kBand));
    const fast::Panel b = in.right(row);
    Tensor part = folded_rows(out, row, a.rows);
    if (out.dtype() == Dtype::f32) {
      std::vector<float> sums(part.size());
      std::memcpy(sums.data(), part.data(), sums.size() * sizeof(float));
      fast::multiply(unit, a, b, in.k, sums.data());
      std::memcpy(part.data(), sums.data(), sums.size() * sizeof(float));
      return;
    }
    for (int64_t i = 0; i < part.size(); ++i) {
      part.set_code(i, dot(unit, a.part(i / in.n, 1, 0).first, b.part(i % in.n, 1, 0).first, in.k,
                           out.dtype(), static_cast<uint32_t>(part.code(i))));
    }
  });
  return out;
}

}  // namespace fp8check
