// The block-scaled fused mixture of experts.
#pragma once

#include "core/contract.h"
#include "core/plan.h"
#include "core/tensors.h"
#include "layer/moe.h"
#include "ops/gemm/probes.h"

namespace fp8check {

Moe layer_of(const Case& inputs);

// The variants of the contract's recipe, the reference's first.
std::vector<Quantizer> moe_quantizers(const Case& contract);

// The contract of blockscale that each product keeps.
Case moe_product_contract(const Case& contract, const char* out_dtype = "f32");

// Gives each expert in use the scales and routing weights of one of some ranges, in turn: a dead
// expert's, those that take its activations to either side of the recipe's floor, and so on.
constexpr int64_t kExpertRanges = 8;
void spread_expert_scales(Case& made, int64_t first_range);

// Makes the tokens as large as they can be, or else as small.
void spread_token_sizes(Case& made, bool large);

ProbeTable moe_probes(const Plan& plan);

const FaultModel& moe_fault_model();

}  // namespace fp8check
