// The keys of the mixture of experts, and what they mean. See docs/layer.md#moe.
#pragma once

#include "core/contract.h"
#include "layer/moe.h"

namespace fp8check {

std::vector<Key> moe_keys(const Arch& arch);

Names moe_recipes();

// Throws Error for keys that contradict each other.
MoeRoundings moe_roundings(const Case& contract);

// The variants of the contract's recipe, the reference's first.
std::vector<Quantizer> moe_quantizers(const Case& contract);

// The quantizer between the products.
MoeQuantizer second_quantizer(const Case& contract);

// The sets of keys that kernels in libraries need together.
struct MoeLibraries {
  Keys vllm_fused{{"rounds", "none"}, {"second_recipe", "vllm-cuda-fused"}};
  Keys vllm_deepgemm{{"rounds", "last"}, {"result_rounds", "first"}};
  Keys aiter_ck{{"gate_up", "f32"}, {"rounds", "last"}, {"sum", "atomic"}};
  Keys aiter_two_stages{
      {"gate_up", "f32"}, {"rounds", "none"}, {"second_recipe", "aiter-asm"}, {"sum", "atomic"}};
  Keys aiter_one_stage{{"gate_up", "f32"},
                       {"rounds", "none"},
                       {"second_recipe", "aiter-asm"},
                       {"sum", "atomic-slices"}};

  [[nodiscard]] std::vector<Keys> all() const {
    return {vllm_fused, vllm_deepgemm, aiter_ck, aiter_two_stages, aiter_one_stage};
  }
};

}  // namespace fp8check
