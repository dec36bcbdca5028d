// Each GEMM's keys and tensors, and the conversions between those and a Gemm.
#include "ops/gemm/operation.h"

#include <fmt/format.h>

#include <cmath>

#include "core/contract.h"
#include "core/tensor_forms.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// The types that a file may hold. Powers of two are often kept in floats, unless they are packed.
std::vector<Dtype> scale_dtypes(ScaleKind kind, Layout layout) {
  if (layout == Layout::packed_ue8m0) return {Dtype::int32};
  if (needs_e8m0(layout)) return {Dtype::e8m0, Dtype::uint8};
  if (kind == ScaleKind::any) return float_dtypes();
  return {Dtype::e8m0, Dtype::uint8, Dtype::f32};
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

// The key `block` is ROWSxCOLUMNS of `b`, and `a` has as many columns.
ScaleBlocks blocks_by_key(const Case& contract, ScaleKind kind) {
  const std::string& block = contract.keys.at("block");
  const int64_t a_rows = contract.keys.contains("a_block_rows")
                             ? integer_key(contract, "a_block_rows").value_or(1)
                             : 1;
  return {a_rows, std::stoll(block), std::stoll(block.substr(block.find('x') + 1)), kind};
}

// Sets `block` to 1xK if it is not set and `b_scale` fits that, but not the default of KxK.
void infer_row_blocks(Case& partial, int64_t k) {
  const Shape b = given_shape(partial, "b").value_or(Shape{});
  if (b.size() != 2) return;
  const auto fits = [&](int64_t rows) {
    return holds_scales(partial, "b_scale", rows, ceil_div(b[1], k));
  };
  if (fits(b[0]) && !fits(ceil_div(b[0], k))) {
    partial.keys.try_emplace("block", fmt::format("1x{}", k));
  }
}

// Sets `a_block_rows` if `a_scale` lacks a row for each row of `a`, and fits just one way of
// dividing those into blocks of a usual height. `k` is the width of the default block.
void infer_a_block_rows(Case& partial, int64_t k) {
  const Shape a = given_shape(partial, "a").value_or(Shape{});
  if (a.size() != 2) return;
  if (const auto block = partial.keys.find("block"); block != partial.keys.end()) {
    k = std::stoll(block->second.substr(block->second.find('x') + 1));
  }
  const auto fits = [&](int64_t rows) {
    return holds_scales(partial, "a_scale", ceil_div(a[0], rows), ceil_div(a[1], k));
  };
  std::vector<int64_t> heights{k, 32, 64, 128, 256};
  std::erase_if(heights, std::not_fn(fits));
  const auto differs = [&](int64_t rows) {
    return std::min(rows, a[0]) != std::min(heights.front(), a[0]);
  };
  if (fits(1) || heights.empty() || std::ranges::any_of(heights, differs)) return;
  partial.keys.try_emplace("a_block_rows", std::to_string(heights.front()));
}

void infer_blockscale_keys(Case& partial) {
  infer_a_block_rows(partial, 128);
  // cuBLASLt pairs square blocks of one operand with rows of the other.
  if (partial.keys.contains("a_block_rows")) infer_row_blocks(partial, 128);
  for (const std::string name : {"a_scale", "b_scale"}) {
    const auto tensor = partial.tensors.find(name);
    if (needs_e8m0(given_layout(partial, name)) ||
        (tensor != partial.tensors.end() && size_of(tensor->second.dtype()) == 1)) {
      partial.keys.try_emplace("scale_dtype", "e8m0");
      infer_row_blocks(partial, 128);
    }
  }
}

void infer_mxfp8_keys(Case& partial) {
  infer_a_block_rows(partial, 32);
  infer_row_blocks(partial, 32);
}

void infer_tensor_scales(Case& partial) {
  for (const std::string name : {"a_scale", "b_scale"}) {
    const std::optional<Shape> shape = given_shape(partial, name);
    if (shape && elements_in(*shape) == 1 && shape->size() <= 2 &&
        given_layout(partial, name) == Layout::row_major) {
      partial.keys.try_emplace(name + "_per", "tensor");
    }
  }
}

ScaleBlocks blocks_of_blockscale(const Case& contract) {
  const bool e8m0 = key_is(contract, "scale_dtype", "e8m0");
  return blocks_by_key(contract, e8m0 ? ScaleKind::e8m0 : ScaleKind::any);
}

ScaleBlocks blocks_of_a8w8(const Case& contract) {
  const auto rows = [&](const char* key) { return key_is(contract, key, "tensor") ? kWhole : 1; };
  return {rows("a_scale_per"), rows("b_scale_per"), kWhole, ScaleKind::any};
}

Key a_block_rows_key() {
  return {.name = "a_block_rows", .choices = {"1"}, .or_number = true, .optional = true};
}

void check_output_keys(const Case& contract) {
  const GemmContract arithmetic = gemm_contract(contract);
  if (is_fp8(arithmetic.out)) {
    if (arithmetic.bias_after_round) throw Error("an FP8 output needs bias_add=f32");
  } else {
    for (const std::string& key : fp8_output_keys()) {
      if (!contract.keys.contains(key) || key_is(contract, key, "false")) continue;
      throw Error(fmt::format("{}={} needs an FP8 output, but out_dtype={}", key,
                              contract.keys.at(key), name_of(arithmetic.out)));
    }
  }
  if (arithmetic.divides && !flag_key(contract, "result_scale")) {
    throw Error("result_scaling=divide needs the input 'result_scale'");
  }
}

float result_scale_in(const Case& inputs) {
  const auto scale = static_cast<float>(inputs.tensors.at("result_scale").value(0));
  if (scale > 0 && std::isnormal(scale)) return scale;
  throw Error(fmt::format("'result_scale' is {}, but must be a positive, normal f32", scale));
}

}  // namespace

GemmOperation::GemmOperation(GemmVariant variant)
    : Operation({variant.name, variant.summary, variant.golden_shape, gemm_fault_model}),
      variant_(std::move(variant)) {}

ScaleBlocks GemmOperation::scale_blocks(const Case& contract) const {
  return variant_.scale_blocks == nullptr ? ScaleBlocks{} : variant_.scale_blocks(contract);
}

GemmStorage GemmOperation::storage(const Case& contract) const {
  const auto layout = [&](const char* key) { return parse_layout(contract.keys.at(key)); };
  return {dtype_key(contract, "a_dtype"),
          dtype_key(contract, "b_dtype"),
          layout("b_layout"),
          layout("a_scale_layout"),
          layout("b_scale_layout"),
          scale_blocks(contract),
          flag_key(contract, "bias"),
          flag_key(contract, "batched"),
          flag_key(contract, "result_scale")};
}

GemmContract gemm_contract(const Case& contract) {
  // An integer unit loses nothing, however long it runs.
  const bool promoted =
      contract.keys.at("accumulate") == "promoted" || is_integer(dtype_key(contract, "a_dtype"));
  const Dtype out = dtype_key(contract, "out_dtype");
  const bool truncates = key_is(contract, "out_rounding", "toward-zero");
  const bool saturates = is_fp8(out) && !key_is(contract, "saturate", "false");
  return {.out = out,
          .promoted = promoted,
          .partials = dtype_key(contract, "partials"),
          .splits = integer_key(contract, "splits").value_or(0),
          .bias_after_round = contract.keys.at("bias_add") == "after-round",
          .rounding = truncates ? Rounding::toward_zero : Rounding::nearest_even,
          .overflow = saturates ? Overflow::saturate : Overflow::ieee,
          .divides = key_is(contract, "result_scaling", "divide")};
}

bool keeps_f32_subnormals(const Case& contract) {
  return key_is(contract, "f32_subnormals", "kept");
}

std::vector<Key> GemmOperation::keys(const Arch& arch) const {
  const std::vector<Dtype>& operands = variant_.operands;
  const bool has_fp8 = std::count(operands.begin(), operands.end(), arch.e4m3) > 0;
  const Names dtypes = dtype_choices(has_fp8 ? arch.e4m3 : operands.front(), operands);
  const Names layouts = variant_.scale_blocks != nullptr ? scale_layouts() : Names{"row-major"};
  Names outputs{"bf16", "f16", "f32"};
  std::ranges::copy(dtype_choices(arch.e4m3, fp8_dtypes()), std::back_inserter(outputs));
  const auto optional = [](const char* name, const Names& choices, const Names& freedoms = {}) {
    return Key{.name = name, .choices = choices, .optional = true, .freedoms = freedoms};
  };
  Key unit = unit_key();
  unit.freedoms = {"any"};
  std::vector<Key> all{
      {"a_dtype", dtypes, "a"},
      {"b_dtype", dtypes, "b"},
      {"out_dtype", outputs, "out"},
      optional("out_rounding", {"nearest-even", "toward-zero"}, {"nearest-even", "toward-zero"}),
      optional("result_scale", {"false", "true"}),
      optional("result_scaling", {"multiply", "divide"}, {"multiply", "divide"}),
      optional("saturate", {"true", "false"}, {"true", "false"}),
      {"b_layout", {"row-major", "preshuffle-16x16"}},
      {"a_scale_layout", layouts},
      {"b_scale_layout", layouts},
      {.name = "accumulate",
       .choices = variant_.fast && arch.scales_in_unit() ? Names{"fast", "promoted"}
                                                         : Names{"promoted", "fast"},
       .freedoms = {"fast"}},
      {.name = "partials", .choices = {"f32", "bf16", "f16"}, .freedoms = {"f16", "bf16"}},
      {.name = "splits", .choices = {"any"}, .or_number = true, .freedoms = {"any"}},
      {.name = "deterministic", .choices = {"true", "false"}, .freedoms = {"false"}},
      {"bias", {"false", "true"}},
      {.name = "bias_add", .choices = {"f32", "after-round"}, .freedoms = {"f32", "after-round"}},
      optional("f32_subnormals", {"any", "kept"}, {"any"}),
      unit};
  if (variant_.batches) all.push_back({"batched", {"false", "true"}});
  all.insert(all.end(), variant_.keys.begin(), variant_.keys.end());
  return all;
}

void GemmOperation::infer_keys(Case& partial) const {
  if (partial.keys.contains("partials") && !key_is(partial, "partials", "f32")) {
    partial.keys.try_emplace("deterministic", "false");
  }
  for (const auto& [given, other] : {std::pair("a_dtype", "b_dtype"), {"b_dtype", "a_dtype"}}) {
    if (partial.keys.contains(given) && !is_fp8(dtype_key(partial, given))) {
      partial.keys.try_emplace(other, partial.keys.at(given));
    }
  }
  if (variant_.batches && given_shape(partial, "a").value_or(Shape{}).size() > 2) {
    partial.keys.try_emplace("batched", "true");
  }
  // A file says whether it has a result scale. Generated cases have one unless they are told not
  // to.
  if (partial.tensors.empty() && partial.keys.contains("out_dtype") &&
      is_fp8(dtype_key(partial, "out_dtype"))) {
    partial.keys.try_emplace("result_scale", "true");
  }
  variant_.infer_keys(partial);
}

void GemmOperation::check_keys(const Case& contract) const {
  const GemmStorage stored = storage(contract);
  if (stored.a != stored.b && !(is_fp8(stored.a) && is_fp8(stored.b))) {
    throw Error(fmt::format("only FP8 formats can be mixed, but 'a' is {} and 'b' is {}",
                            name_of(stored.a), name_of(stored.b)));
  }
  if (gemm_contract(contract).partials != Dtype::f32 && keeps_f32_subnormals(contract)) {
    throw Error("f32_subnormals=kept needs partials=f32");
  }
  check_output_keys(contract);
  demanded_unit(contract);
  if (stored.b_layout != Layout::row_major && size_of(stored.b) != 1) {
    throw Error(fmt::format("preshuffle-16x16 holds one-byte weights, not {}", name_of(stored.b)));
  }
  const ScaleBlocks& blocks = stored.blocks;
  for (const auto& [key, rows] :
       {std::pair("a_scale_layout", blocks.a_rows), {"b_scale_layout", blocks.b_rows}}) {
    const std::string& layout = contract.keys.at(key);
    if (needs_e8m0(parse_layout(layout)) && blocks.kind != ScaleKind::e8m0) {
      throw Error(fmt::format("{}={} holds only e8m0 scales, and these are not", key, layout));
    }
    if (rows == kWhole && layout != "row-major") {
      throw Error(
          fmt::format("one scale for a whole tensor has no layout, but {}={}", key, layout));
    }
  }
}

Signature GemmOperation::signature_for(const Case& contract) const {
  check_keys(contract);
  return declare(contract);
}

Signature GemmOperation::declare(const Case& contract) const {
  const GemmStorage stored = storage(contract);
  const ScaleBlocks& blocks = stored.blocks;
  const auto matrices = [&](const Axis& rows, const Axis& columns) {
    return stored.batched ? std::vector<Axis>{"B", rows, columns} : std::vector{rows, columns};
  };
  const auto scales = [&](const std::string& name, const Axis& rows, int64_t per, Layout layout) {
    const std::vector<Dtype> dtypes = scale_dtypes(blocks.kind, layout);
    if (per == kWhole) return single_element(contract, name, dtypes);
    return TensorDeclaration{
        .name = name,
        .dtypes = dtypes,
        .axes = matrices(rows / per, blocks.k == kWhole ? Axis(1) : Axis("K") / blocks.k),
        .layout = layout,
        .because = fmt::format(" and {}_layout={}", name, contract.keys.at(name + "_layout"))};
  };
  TensorDeclaration result_scale = single_element(contract, "result_scale", {Dtype::f32});
  result_scale.only_if = KeyValue{"result_scale", "true"};
  const bool plain_b = stored.b_layout == Layout::row_major;
  Signature declared{
      .dimensions = {{"M", 70, 16384}, {"N", 150, 32768}, {"K", 420, 32768}},
      .tensors = {{"a", {stored.a}, matrices("M", "K"), kStrided},
                  {"b", {stored.b}, matrices("N", "K"), plain_b, {}, stored.b_layout},
                  {"bias", float_dtypes(), {"N"}, false, KeyValue{"bias", "true"}},
                  result_scale,
                  {"out", {dtype_key(contract, "out_dtype")}, matrices("M", "N"), kStrided}},
      .work_dimensions = {"B", "M", "N", "K"},
      .units = UnitUse::replayed};
  if (variant_.batches) declared.dimensions.insert(declared.dimensions.begin(), batch_dimension());
  if (blocks.kind != ScaleKind::none) {
    declared.tensors.insert(declared.tensors.begin() + 2,
                            {scales("a_scale", "M", blocks.a_rows, stored.a_scale_layout),
                             scales("b_scale", "N", blocks.b_rows, stored.b_scale_layout)});
  }
  declared.dimension("K").multiple = variant_.k_multiple;
  if (!plain_b) {
    declared.dimension("N").demand_multiple(16, "b_layout=preshuffle-16x16");
    declared.dimension("K").demand_multiple(32, "b_layout=preshuffle-16x16");
  }
  return declared;
}

std::vector<float> floats_of(const Tensor& tensor) {
  const Dtype dtype = tensor.dtype() == Dtype::uint8 ? Dtype::e8m0 : tensor.dtype();
  std::vector<float> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    values[i] = static_cast<float>(decode(dtype, tensor.code(i)));
  }
  return values;
}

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
    inputs.tensors["bias"] =
        tensor_from(bias_dtype(stacked.contract), {shape.end()[-2]}, stacked.bias);
  }
  if (flag_key(inputs, "result_scale")) {
    inputs.tensors["result_scale"] =
        tensor_from(Dtype::f32, {1}, std::vector{stacked.result_scale.value_or(1)});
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
    if (stored.result_scale) gemms.back().result_scale = result_scale_in(inputs);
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

const GemmOperation& gemm_operation(std::string_view name) {
  using enum Dtype;
  static const std::array<GemmOperation, 4> all{
      GemmOperation({.name = "blockscale",
                     .summary = "FP8 GEMM with 1x128 activation scales and 128x128 weight scales",
                     .operands = fp8_dtypes(),
                     .golden_shape = {9, 136, 416},
                     .keys = {{"block", {"128x128", "1x128", "64x64", "1x64", "32x32", "1x32"}},
                              {"scale_dtype", {"f32", "e8m0"}},
                              a_block_rows_key()},
                     .infer_keys = infer_blockscale_keys,
                     .scale_blocks = blocks_of_blockscale}),
      GemmOperation(
          {.name = "mxfp8",
           .summary = "FP8 GEMM with an e8m0 scale for each 32 of K",
           .operands = fp8_dtypes(),
           .fast = true,
           .k_multiple = 32,
           // With the common shapes, M takes each value that SGLang's DeepSeek-V4.1 does.
           .model_shapes = {{12, 1856, 1280}, {24, 512, 5120}, {96, 576, 1280}},
           .keys = {{"block", {"32x32", "1x32"}}, a_block_rows_key()},
           .infer_keys = infer_mxfp8_keys,
           .scale_blocks =
               [](const Case& contract) { return blocks_by_key(contract, ScaleKind::e8m0); }}),
      GemmOperation(
          {.name = "a8w8",
           .summary = "FP8 or int8 GEMM with a scale for each tensor, token or channel",
           .operands = {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, int8},
           .batches = true,
           .keys = {{"a_scale_per", {"token", "tensor"}}, {"b_scale_per", {"channel", "tensor"}}},
           .infer_keys = infer_tensor_scales,
           .scale_blocks = blocks_of_a8w8}),
      GemmOperation({.name = "a16w16",
                     .summary = "bf16 or f16 GEMM",
                     .operands = {bf16, f16},
                     .batches = true})};
  for (const GemmOperation& operation : all) {
    if (operation.name() == name) return operation;
  }
  throw Error(fmt::format("{} is no GEMM", name));
}

}  // namespace fp8check
