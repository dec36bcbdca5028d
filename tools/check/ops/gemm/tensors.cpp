// A GEMM's keys and tensors.
#include <fmt/format.h>

#include "contract.h"
#include "layout.h"
#include "ops/gemm/gemm_operation.h"

namespace fp8check {
namespace {

Layout layout_of(const Case& contract, const std::string& tensor) {
  return parse_layout(contract.keys.at(tensor + "_layout"));
}

// M, N and K.
Shape shape_of(const Case& inputs) {
  const Shape& a = tensor_of(inputs, "a").shape();
  const Shape& b = tensor_of(inputs, "b").shape();
  if (a.size() != 2 || b.size() != 2 || a[1] != b[1]) {
    throw Error(fmt::format("tensors 'a' and 'b' must be [M,K] and [N,K], but are {} and {}",
                            to_string(a), to_string(b)));
  }
  return {a[0], b[0], a[1]};
}

std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = static_cast<float>(tensor.value(i));
  return values;
}

Tensor tensor_from(Dtype dtype, const Shape& shape, const std::vector<float>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, values[i]);
  return tensor;
}

}  // namespace

GemmContract gemm_contract(const Case& contract) {
  return {dtype_key(contract, "out_dtype"), contract.keys.at("accumulate") == "promoted",
          dtype_key(contract, "partials"), integer_key(contract, "splits").value_or(0),
          contract.keys.at("bias_add") == "after-round"};
}

std::vector<Key> GemmOperation::keys(const Arch& arch) const {
  return {{"a_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), "a"},
          {"b_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), "b"},
          {"out_dtype", {"bf16", "f16", "f32"}, "out"},
          {"b_layout", {"row-major", "preshuffle-16x16"}},
          {"a_scale_layout", {"row-major", "transposed"}},
          {"b_scale_layout", {"row-major", "transposed"}},
          {"accumulate", {"promoted", "fast"}},
          {"partials", {"f32", "bf16", "f16"}},
          {"splits", {"any"}, "", true},
          {"deterministic", {"true", "false"}},
          {"bias", {"false", "true"}},
          {"bias_add", {"f32", "after-round"}},
          unit_key()};
}

void GemmOperation::infer_keys(Case& partial) const {
  if (partial.tensors.contains("bias")) partial.keys.try_emplace("bias", "true");
  const auto partials = partial.keys.find("partials");
  if (partials != partial.keys.end() && partials->second != "f32") {
    partial.keys.try_emplace("deterministic", "false");
  }
}

void GemmOperation::check_keys(const Case& contract) const {
  gemm_contract(contract);
  demanded_unit(contract);
  if (contract.tensors.contains("bias") && contract.keys.at("bias") == "false") {
    throw Error("there is a tensor 'bias', but bias=false");
  }
}

std::map<std::string, TensorSpec> GemmOperation::outputs(const Case& inputs) const {
  const Shape shape = shape_of(inputs);
  const ScaleBlocks blocks = scale_blocks(inputs);
  const std::vector<Dtype> floats{Dtype::f32, Dtype::bf16, Dtype::f16};
  stored_shape(layout_of(inputs, "b"), shape[1], shape[2]);
  for (const auto& [name, rows] : {std::pair("a_scale", ceil_div(shape[0], blocks.a_rows)),
                                   std::pair("b_scale", ceil_div(shape[1], blocks.b_rows))}) {
    const std::string key = std::string(name) + "_layout";
    expect_tensor(inputs, name, floats,
                  stored_shape(layout_of(inputs, name), rows, ceil_div(shape[2], blocks.k)),
                  fmt::format("for M, N, K = {} and {}={}", fmt::join(shape, ", "), key,
                              inputs.keys.at(key)));
  }
  if (inputs.keys.at("bias") == "true") expect_tensor(inputs, "bias", floats, {shape[1]}, "for N");
  return {{"out", {dtype_key(inputs, "out_dtype"), {shape[0], shape[1]}}}};
}

Names GemmOperation::stridable(const Case& inputs) const {
  if (layout_of(inputs, "b") != Layout::row_major) return {"a", "out"};
  return {"a", "b", "out"};
}

int64_t GemmOperation::multiply_adds(const Case& inputs) const {
  const Shape shape = shape_of(inputs);
  return shape[0] * shape[1] * shape[2];
}

Gemm GemmOperation::blank(const Case& contract, const Shape& shape) const {
  const ScaleBlocks blocks = scale_blocks(contract);
  const int64_t groups = ceil_div(shape[2], blocks.k);
  const auto operand = [&](const char* key, int64_t rows, int64_t rows_per_scale) {
    return Operand{Tensor(dtype_key(contract, key), {rows, shape[2]}),
                   std::vector<float>(ceil_div(rows, rows_per_scale) * groups, 1), rows_per_scale,
                   groups};
  };
  return {operand("a_dtype", shape[0], blocks.a_rows), operand("b_dtype", shape[1], blocks.b_rows),
          blocks.k, std::vector<float>(contract.keys.at("bias") == "true" ? shape[1] : 0),
          gemm_contract(contract)};
}

Gemm GemmOperation::load(const Case& inputs) const {
  Gemm gemm = blank(inputs, shape_of(inputs));
  gemm.a.codes = inputs.tensors.at("a");
  gemm.b.codes = unpack(layout_of(inputs, "b"), inputs.tensors.at("b"), gemm.n(), gemm.k());
  for (const auto& [name, operand] : {std::pair("a_scale", &gemm.a), {"b_scale", &gemm.b}}) {
    const int64_t rows = ceil_div(operand->codes.shape()[0], operand->rows_per_scale);
    operand->scales =
        floats_of(unpack(layout_of(inputs, name), inputs.tensors.at(name), rows, operand->groups));
    if (gemm.k() == 0)
      *operand = {operand->codes, std::vector<float>(rows, 1), operand->rows_per_scale};
  }
  if (!gemm.bias.empty()) gemm.bias = floats_of(inputs.tensors.at("bias"));
  return gemm;
}

void GemmOperation::store(const Gemm& gemm, Case& inputs) {
  inputs.tensors["a"] = gemm.a.codes;
  inputs.tensors["b"] = pack(layout_of(inputs, "b"), gemm.b.codes);
  for (const auto& [name, operand] : {std::pair("a_scale", &gemm.a), {"b_scale", &gemm.b}}) {
    const Shape shape{std::ssize(operand->scales) / operand->groups, operand->groups};
    inputs.tensors[name] =
        pack(layout_of(inputs, name), tensor_from(Dtype::f32, shape, operand->scales));
  }
  if (!gemm.bias.empty()) {
    inputs.tensors["bias"] = tensor_from(gemm.contract.out, {gemm.n()}, gemm.bias);
  }
}

}  // namespace fp8check
