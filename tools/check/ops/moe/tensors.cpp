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

Case moe_product_contract(const Case& contract, const char* out_dtype) {
  const std::string& codes = contract.keys.at("w_dtype");
  const Keys keys{{"a_dtype", codes}, {"b_dtype", codes}, {"out_dtype", out_dtype}};
  return with_complete_contract(contract_like(contract, "blockscale", keys));
}

}  // namespace fp8check
