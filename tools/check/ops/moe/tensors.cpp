#include "ops/moe/tensors.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "core/tensors.h"
#include "ops/gemm/operation.h"

namespace fp8check {
namespace {

std::vector<Operand> experts_in(const Case& inputs, const std::string& name) {
  const Tensor& codes = inputs.tensors.at(name);
  const Tensor& scales = inputs.tensors.at(name + "_scale");
  std::vector<Operand> experts;
  for (int64_t id = 0, i = 0; id < codes.shape()[0]; ++id) {
    Operand& expert =
        experts.emplace_back(Operand{matrix_in(codes, id), {}, kMoeBlock, scales.shape()[2]});
    expert.scales.resize(scales.shape()[1] * scales.shape()[2]);
    for (float& scale : expert.scales) scale = static_cast<float>(scales.value(i++));
  }
  return experts;
}

// The same rows of the gate's half and of the other.
Tensor part_of_halves(const Tensor& w1, int64_t first, int64_t length) {
  const Shape& shape = w1.shape();
  const Tensor halves = w1.view(w1.dtype(), {shape[0], 2, shape[1] / 2, shape[2]});
  return part_of(halves, 2, first, length).view(w1.dtype(), {shape[0], 2 * length, shape[2]});
}

}  // namespace

Moe layer_of(const Case& inputs) {
  return {inputs.tensors.at("x"),
          experts_in(inputs, "w1"),
          experts_in(inputs, "w2"),
          inputs.tensors.at("topk_ids"),
          inputs.tensors.at("topk_weights"),
          moe_quantizers(inputs),
          inputs.keys.at("weight_at") == "input"};
}

std::vector<Quantizer> moe_quantizers(const Case& contract) {
  std::vector<Quantizer> variants;
  for (const Recipe& recipe : find_recipe(contract.keys.at("recipe"), Scope::group)) {
    variants.emplace_back(recipe, dtype_key(contract, "x_dtype"), dtype_key(contract, "w_dtype"));
  }
  return variants;
}

void check_moe_widths(int64_t hidden, int64_t inner) {
  if (hidden > 0 && inner > 0 && hidden % kMoeBlock == 0 && inner % kMoeBlock == 0) return;
  throw Error(fmt::format(
      "moe needs H and I to be positive multiples of 128, but they are {} and {}", hidden, inner));
}

Case moe_product_contract(const Case& contract, const char* out_dtype) {
  const std::string& codes = contract.keys.at("w_dtype");
  const Keys keys{{"a_dtype", codes}, {"b_dtype", codes}, {"out_dtype", out_dtype}};
  return with_complete_contract(contract_like(contract, "blockscale", keys));
}

Shape moe_lengths(const Case& inputs) {
  const Shape& w2 = inputs.tensors.at("w2").shape();
  const Shape& ids = inputs.tensors.at("topk_ids").shape();
  return {ids[0], w2[1], w2[2], w2[0], ids[1]};
}

std::optional<Case> cropped_moe(const Case& inputs, size_t axis, int64_t first, int64_t length) {
  enum Axis : uint8_t { tokens, hidden, inner, experts, topk };
  if ((axis == hidden || axis == inner) && (first % kMoeBlock != 0 || length % kMoeBlock != 0)) {
    return std::nullopt;
  }
  Case part = inputs;
  part.tensors.erase("out");
  const auto crop = [&](const std::string& name, int64_t along) {
    const int64_t step = name.ends_with("_scale") && axis != experts ? kMoeBlock : 1;
    Tensor& tensor = part.tensors.at(name);
    tensor = axis == inner && name.starts_with("w1")
                 ? part_of_halves(tensor, first / step, length / step)
                 : part_of(tensor, along, first / step, length / step);
  };
  if (axis == tokens || axis == hidden) crop("x", axis == tokens ? 0 : 1);
  if (axis == tokens || axis == topk) {
    for (const char* name : {"topk_ids", "topk_weights"}) crop(name, axis == tokens ? 0 : 1);
    return part;
  }
  const int64_t along = axis == experts ? 0 : axis == hidden ? 1 : 2;
  for (const char* name : {"w1", "w1_scale"}) crop(name, (3 - along) % 3);
  for (const char* name : {"w2", "w2_scale"}) crop(name, along);
  if (axis != experts) return part;
  // Only experts that no token takes can go.
  const Tensor& given = inputs.tensors.at("topk_ids");
  Tensor& ids = part.tensors["topk_ids"] = Tensor(given.dtype(), given.shape());
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = static_cast<int64_t>(given.code(i)) - first;
    if (id < 0 || id >= length) return std::nullopt;
    ids.set_code(i, id);
  }
  return part;
}

}  // namespace fp8check
