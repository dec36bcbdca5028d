// Between a GEMM's tensors, as they are stored, and a Gemm.
#include "core/tensors.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "ops/gemm/operation.h"
#include "ops/gemm/subnormals.h"
#include "quant/layout.h"

namespace fp8check {
namespace {

Layout layout_of(const Case& contract, const std::string& tensor) {
  return parse_layout(contract.keys.at(tensor + "_layout"));
}

struct Dimensions {
  Shape batch;
  int64_t m, n, k;

  // From [..., M, N, K].
  explicit Dimensions(const Shape& shape)
      : batch(shape.begin(), shape.end() - 3),
        m(shape.end()[-3]),
        n(shape.end()[-2]),
        k(shape.back()) {}

  [[nodiscard]] Shape of_each(const Shape& matrix) const {
    Shape shape = batch;
    shape.insert(shape.end(), matrix.begin(), matrix.end());
    return shape;
  }
  [[nodiscard]] int64_t count() const {
    int64_t matrices = 1;
    for (const int64_t length : batch) matrices *= length;
    return matrices;
  }
};

Dimensions dimensions_of(const Case& inputs) {
  Shape a = tensor_of(inputs, "a").shape();
  const Shape& b = tensor_of(inputs, "b").shape();
  const auto key = inputs.keys.find("batched");
  const bool batched = key != inputs.keys.end() && key->second == "true";
  if (a.size() < 2 || (a.size() > 2 && !batched) || a.size() != b.size() || a.back() != b.back() ||
      !std::equal(a.begin(), a.end() - 2, b.begin())) {
    throw Error(
        fmt::format("tensors 'a' and 'b' must be [{0}M,K] and [{0}N,K], but are {1} and {2}",
                    batched ? "...," : "", to_string(a), to_string(b)));
  }
  a.insert(a.end() - 1, b.end()[-2]);
  return Dimensions(a);
}

// One operand's scales, in each matrix of a batch.
struct ScaleTensor {
  std::string name;
  Operand Gemm::*operand;
  int64_t rows_per_scale, rows, groups;

  [[nodiscard]] bool is_single() const { return rows_per_scale == kWhole; }
};

std::vector<ScaleTensor> scale_tensors(const ScaleBlocks& blocks, const Dimensions& size) {
  if (blocks.kind == ScaleKind::none) return {};
  const int64_t groups = blocks.k == kWhole ? 1 : ceil_div(size.k, blocks.k);
  return {{"a_scale", &Gemm::a, blocks.a_rows, ceil_div(size.m, blocks.a_rows), groups},
          {"b_scale", &Gemm::b, blocks.b_rows, ceil_div(size.n, blocks.b_rows), groups}};
}

// The types that a file may hold. Powers of two are often kept in floats, unless they are packed.
std::vector<Dtype> scale_dtypes(ScaleKind kind, Layout layout) {
  if (layout == Layout::packed_ue8m0) return {Dtype::int32};
  if (needs_e8m0(layout)) return {Dtype::e8m0, Dtype::uint8};
  if (kind == ScaleKind::any) return {Dtype::f32, Dtype::bf16, Dtype::f16};
  return {Dtype::e8m0, Dtype::uint8, Dtype::f32};
}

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

Names GemmOperation::dimensions() const {
  return traits_.batches ? Names{"B", "M", "N", "K"} : Names{"M", "N", "K"};
}

Names GemmOperation::inputs() const {
  return traits_.scaled ? Names{"a", "b", "a_scale", "b_scale", "bias"} : Names{"a", "b", "bias"};
}

std::map<std::string, TensorSpec> GemmOperation::outputs(const Case& inputs) const {
  const Dimensions size = dimensions_of(inputs);
  check_weights(inputs, size.n, size.k);
  const ScaleBlocks blocks = scale_blocks(inputs);
  for (const ScaleTensor& scales : scale_tensors(blocks, size)) {
    const Layout layout = layout_of(inputs, scales.name);
    const Tensor& given = tensor_of(inputs, scales.name);
    const Shape single = given.size() == 1 && given.shape().size() <= 2 ? given.shape() : Shape{1};
    const std::string key = scales.name + "_layout";
    expect_tensor(inputs, scales.name, scale_dtypes(blocks.kind, layout),
                  scales.is_single()
                      ? single
                      : size.of_each(stored_shape(layout, scales.rows, scales.groups)),
                  scales.is_single() ? "for one scale over the whole tensor"
                                     : fmt::format("for M, N, K = {}, {}, {} and {}={}", size.m,
                                                   size.n, size.k, key, inputs.keys.at(key)));
  }
  if (inputs.keys.at("bias") == "true") {
    expect_tensor(inputs, "bias", {Dtype::f32, Dtype::bf16, Dtype::f16}, {size.n}, "for N");
  }
  return {{"out", {dtype_key(inputs, "out_dtype"), size.of_each({size.m, size.n})}}};
}

Names GemmOperation::stridable(const Case& inputs) const {
  if (layout_of(inputs, "b") != Layout::row_major) return {"a", "out"};
  return {"a", "b", "out"};
}

int64_t GemmOperation::multiply_adds(const Case& inputs) const {
  return inputs.tensors.at("a").size() * dimensions_of(inputs).n;
}

Gemm GemmOperation::blank(const Case& contract, const Shape& shape) const {
  const Dimensions size(shape);
  Gemm gemm = gemm_of(contract, scale_blocks(contract),
                      Tensor(dtype_key(contract, "a_dtype"), {size.count() * size.m, size.k}),
                      Tensor(dtype_key(contract, "b_dtype"), {size.count() * size.n, size.k}));
  if (contract.keys.at("bias") == "true") gemm.bias.resize(size.n);
  return gemm;
}

void GemmOperation::store(const Gemm& stacked, const Shape& shape, Case& inputs) const {
  const Dimensions size(shape);
  const auto unstacked = [&](const Tensor& codes, int64_t rows) {
    return codes.view(codes.dtype(), size.of_each({rows, size.k}));
  };
  if (!size.batch.empty()) inputs.keys["batched"] = "true";
  inputs.tensors["a"] = unstacked(stacked.a.codes, size.m);
  inputs.tensors["b"] = pack(layout_of(inputs, "b"), unstacked(stacked.b.codes, size.n));
  const ScaleBlocks blocks = scale_blocks(inputs);
  for (const ScaleTensor& scales : scale_tensors(blocks, size)) {
    inputs.tensors[scales.name] =
        pack(layout_of(inputs, scales.name),
             tensor_from(blocks.kind == ScaleKind::e8m0 ? Dtype::e8m0 : Dtype::f32,
                         scales.is_single() ? Shape{1} : size.of_each({scales.rows, scales.groups}),
                         (stacked.*scales.operand).scales));
  }
  if (!stacked.bias.empty()) {
    inputs.tensors["bias"] = tensor_from(stacked.contract.out, {size.n}, stacked.bias);
  }
}

std::vector<Gemm> GemmOperation::load(const Case& inputs) const {
  const Dimensions size = dimensions_of(inputs);
  if (size.m == 0 || size.n == 0 || size.count() == 0) return {blank(inputs, {0, 0, 0})};
  const ScaleBlocks blocks = scale_blocks(inputs);
  const Tensor b = unpack(layout_of(inputs, "b"), inputs.tensors.at("b"), size.n, size.k);
  std::vector<Gemm> gemms;
  for (int64_t i = 0; i < size.count(); ++i) {
    gemms.push_back(gemm_of(inputs, blocks, matrix_in(inputs.tensors.at("a"), i), matrix_in(b, i)));
    if (inputs.keys.at("bias") == "true") gemms.back().bias = floats_of(inputs.tensors.at("bias"));
  }
  for (const ScaleTensor& scales : scale_tensors(blocks, size)) {
    const Tensor all = unpack(layout_of(inputs, scales.name), inputs.tensors.at(scales.name),
                              scales.rows, scales.groups);
    for (int64_t i = 0; i < size.count() && size.k > 0; ++i) {
      (gemms[i].*scales.operand).scales = floats_of(scales.is_single() ? all : matrix_in(all, i));
    }
  }
  return gemms;
}

Shape GemmOperation::lengths(const Case& inputs) const {
  const Dimensions size = dimensions_of(inputs);
  if (size.batch.empty()) return {size.m, size.n, size.k};
  return {size.count(), size.m, size.n, size.k};
}

std::optional<Case> GemmOperation::cropped(const Case& inputs, size_t axis, int64_t first,
                                           int64_t length) const {
  const Dimensions size = dimensions_of(inputs);
  if (size.batch.size() > 1) return std::nullopt;
  enum Axis : uint8_t { batch, rows, columns, depth };
  const auto cut = static_cast<Axis>(axis + 1 - size.batch.size());
  const ScaleBlocks blocks = scale_blocks(inputs);
  Case part = inputs;
  std::erase_if(part.tensors, [](const auto& entry) { return is_output(entry.first); });

  // A matrix in any layout, each of whose elements covers so many rows and so much of K.
  const auto crop = [&](const std::string& name, Axis own, Shape whole, Shape cover) {
    const Layout layout = name == "a" ? Layout::row_major : layout_of(inputs, name);
    const int64_t step = cut == batch   ? 1
                         : cut == depth ? cover[1]
                         : cut == own   ? cover[0]
                                        : kWhole;
    if (step == kWhole) return true;
    if (first % step != 0) return false;
    const Tensor plain = unpack(layout, inputs.tensors.at(name), whole[0], whole[1]);
    part.tensors[name] = pack(layout, part_of(plain,
                                              cut == batch   ? 0
                                              : cut == depth ? -1
                                                             : -2,
                                              first / step, ceil_div(length, step)));
    return true;
  };
  try {
    check_weights(inputs, cut == columns ? length : size.n, cut == depth ? length : size.k);
  } catch (const Error&) {
    return std::nullopt;
  }
  crop("a", rows, {size.m, size.k}, {1, 1});
  crop("b", columns, {size.n, size.k}, {1, 1});
  for (const ScaleTensor& scales : scale_tensors(blocks, size)) {
    if (!scales.is_single() &&
        !crop(scales.name, scales.operand == &Gemm::a ? rows : columns,
              {scales.rows, scales.groups}, {scales.rows_per_scale, blocks.k})) {
      return std::nullopt;
    }
  }
  if (cut == columns && inputs.tensors.contains("bias")) {
    part.tensors["bias"] = part_of(inputs.tensors.at("bias"), 0, first, length);
  }
  return part;
}

}  // namespace fp8check
