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

ProbeTable moe_probes(const Plan& plan);

const FaultModel& moe_fault_model();

}  // namespace fp8check
