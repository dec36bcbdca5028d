// The block-scaled fused mixture of experts.
#pragma once

#include "core/plan.h"
#include "core/tensors.h"
#include "ops/gemm/probes.h"
#include "ops/moe/contract.h"

namespace fp8check {

Moe layer_of(const Case& inputs);

// A token's output depends on nothing but its rows of these.
std::vector<Tensor> token_inputs(const Moe& layer);

Moe with_tokens(Moe layer, const std::vector<int64_t>& tokens);

Verdict judge_moe(const Case& judged);

// The contract of blockscale that each product keeps.
Case moe_product_contract(const Case& contract, const char* out_dtype = "f32");

// Gives each expert in use the scales and routing weights of one of some ranges, in turn: a dead
// expert's, those that take its activations to either side of the recipe's floor, and so on.
constexpr int64_t kExpertRanges = 8;
void spread_expert_scales(Case& made, int64_t first_range, double largest_input);

// Makes the tokens as large as they can be, or else as small.
void spread_token_sizes(Case& made, bool large, double largest_input);

ProbeTable moe_probes(const Plan& plan);

const FaultModel& moe_fault_model();

}  // namespace fp8check
