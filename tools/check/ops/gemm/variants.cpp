// The GEMMs, as data.
#include <fmt/format.h>

#include "core/contract.h"
#include "ops/gemm/operation.h"

namespace fp8check {
namespace {

// The key `block` is ROWSxCOLUMNS of `b`, and `a` has 1xCOLUMNS.
ScaleBlocks blocks_by_key(const Case& contract, ScaleKind kind) {
  const std::string& block = contract.keys.at("block");
  return {1, std::stoll(block), std::stoll(block.substr(block.find('x') + 1)), kind};
}

// Sets `block` to 1xK if it is not set and `b_scale` fits that, but not the default of KxK.
void infer_row_blocks(Case& partial, int64_t k) {
  if (!partial.tensors.contains("b") || !partial.tensors.contains("b_scale")) return;
  const Shape& b = partial.tensors.at("b").shape();
  if (b.size() != 2) return;
  const auto named = partial.keys.find("b_scale_layout");
  const Layout layout =
      named == partial.keys.end() ? Layout::row_major : parse_layout(named->second);
  const auto fits = [&](int64_t rows) {
    return partial.tensors.at("b_scale").shape() == stored_shape(layout, rows, ceil_div(b[1], k));
  };
  if (fits(b[0]) && !fits(ceil_div(b[0], k))) {
    partial.keys.try_emplace("block", fmt::format("1x{}", k));
  }
}

void infer_e8m0_scales(Case& partial) {
  for (const std::string name : {"a_scale", "b_scale"}) {
    const auto layout = partial.keys.find(name + "_layout");
    const auto tensor = partial.tensors.find(name);
    if ((layout != partial.keys.end() && needs_e8m0(parse_layout(layout->second))) ||
        (tensor != partial.tensors.end() && size_of(tensor->second.dtype()) == 1)) {
      partial.keys.try_emplace("scale_dtype", "e8m0");
      infer_row_blocks(partial, 128);
    }
  }
}

void infer_tensor_scales(Case& partial) {
  for (const std::string name : {"a_scale", "b_scale"}) {
    const auto scale = partial.tensors.find(name);
    const auto layout = partial.keys.find(name + "_layout");
    if (scale != partial.tensors.end() && scale->second.size() == 1 &&
        scale->second.shape().size() <= 2 &&
        (layout == partial.keys.end() || layout->second == "row-major")) {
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

}  // namespace

const GemmOperation& gemm_operation(std::string_view name) {
  using enum Dtype;
  static const std::array<GemmOperation, 4> all{
      GemmOperation({.name = "blockscale",
                     .summary = "FP8 GEMM with 1x128 activation scales and 128x128 weight scales",
                     .operands = fp8_dtypes(),
                     .golden_shape = {9, 136, 416},
                     .keys = {{"block", {"128x128", "1x128", "64x64", "1x64", "32x32", "1x32"}},
                              {"scale_dtype", {"f32", "e8m0"}}},
                     .infer_keys = infer_e8m0_scales,
                     .scale_blocks = blocks_of_blockscale}),
      GemmOperation(
          {.name = "mxfp8",
           .summary = "FP8 GEMM with an e8m0 scale for each 32 of K",
           .operands = fp8_dtypes(),
           .fast = true,
           .k_multiple = 32,
           // With the common shapes, M takes each value that SGLang's DeepSeek-V4.1 does.
           .model_shapes = {{12, 1856, 1280}, {24, 512, 5120}, {96, 576, 1280}},
           .keys = {{"block", {"32x32", "1x32"}}},
           .infer_keys = [](Case& partial) { infer_row_blocks(partial, 32); },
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
