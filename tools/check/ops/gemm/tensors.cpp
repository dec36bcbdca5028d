// Between a GEMM's tensors, as they are stored, and a Gemm.
#include "core/tensors.h"

#include "core/contract.h"
#include "ops/gemm/operation.h"

namespace fp8check {
namespace {

std::vector<float> floats_of(const Tensor& tensor) {
  const Dtype dtype = tensor.dtype() == Dtype::uint8 ? Dtype::e8m0 : tensor.dtype();
  std::vector<float> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    values[i] = static_cast<float>(decode(dtype, tensor.code(i)));
  }
  return values;
}

Tensor tensor_from(Dtype dtype, const Shape& shape, const std::vector<float>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, values[i]);
  return tensor;
}

// With scales of one.
Gemm gemm_of(const Case& contract, const ScaleBlocks& blocks, const Tensor& a, const Tensor& b) {
  const int64_t groups = std::max<int64_t>(ceil_div(a.shape()[1], blocks.k), 1);
  const auto operand = [&](const Tensor& codes, int64_t rows_per_scale) {
    return Operand{codes,
                   std::vector<float>(ceil_div(codes.shape()[0], rows_per_scale) * groups, 1),
                   rows_per_scale, groups};
  };
  return {
      operand(a, blocks.a_rows), operand(b, blocks.b_rows), blocks.k, {}, gemm_contract(contract)};
}

}  // namespace

Gemm GemmOperation::blank(const Case& contract, const Shape& shape) const {
  const GemmStorage stored = storage(contract);
  const int64_t batch = shape.size() > 3 ? shape.front() : 1;
  const int64_t n = shape.end()[-2];
  Gemm gemm =
      gemm_of(contract, stored.blocks, Tensor(stored.a, {batch * shape.end()[-3], shape.back()}),
              Tensor(stored.b, {batch * n, shape.back()}));
  if (stored.bias) gemm.bias.resize(n);
  return gemm;
}

void GemmOperation::store(const Gemm& stacked, const Shape& shape, Case& inputs) const {
  if (shape.size() > 3) inputs.keys["batched"] = "true";
  Signature declared = declare(inputs);
  const Binding binding(declared, shape);
  const ScaleKind kind = scale_blocks(inputs).kind;
  for (const auto& [name, operand] : {std::pair("a", &stacked.a), {"b", &stacked.b}}) {
    const TensorDeclaration& codes = declared.tensor(name);
    inputs.tensors[name] =
        pack(codes.layout, operand->codes.view(operand->codes.dtype(), binding.shape_of(codes)));
    if (kind == ScaleKind::none) continue;
    const TensorDeclaration& scales = declared.tensor(codes.name + "_scale");
    inputs.tensors[scales.name] =
        pack(scales.layout, tensor_from(kind == ScaleKind::e8m0 ? Dtype::e8m0 : Dtype::f32,
                                        binding.shape_of(scales), operand->scales));
  }
  if (!stacked.bias.empty()) {
    inputs.tensors["bias"] = tensor_from(stacked.contract.out, {shape.end()[-2]}, stacked.bias);
  }
}

std::vector<Gemm> GemmOperation::load(const Case& inputs) const {
  Signature declared = declare(inputs);
  const Binding binding(declared, inputs);
  const int64_t batch = binding.length("B");
  if (batch * binding.length("M") * binding.length("N") == 0) return {blank(inputs, {0, 0, 0})};
  const GemmStorage stored = storage(inputs);
  const Tensor b = binding.unpacked(declared.tensor("b"), inputs);
  std::vector<Gemm> gemms;
  for (int64_t i = 0; i < batch; ++i) {
    gemms.push_back(
        gemm_of(inputs, stored.blocks, matrix_in(inputs.tensors.at("a"), i), matrix_in(b, i)));
    if (stored.bias) gemms.back().bias = floats_of(inputs.tensors.at("bias"));
  }
  if (stored.blocks.kind == ScaleKind::none || binding.length("K") == 0) return gemms;
  for (const auto& [name, operand] : {std::pair("a_scale", &Gemm::a), {"b_scale", &Gemm::b}}) {
    const Tensor all = binding.unpacked(declared.tensor(name), inputs);
    for (int64_t i = 0; i < batch; ++i) {
      (gemms[i].*operand).scales = floats_of(all.size() == 1 ? all : matrix_in(all, i));
    }
  }
  return gemms;
}

}  // namespace fp8check
