// Between a mixture of experts' tensors and its model.
#pragma once

#include <optional>

#include "fp8check/case.h"
#include "layer/moe.h"

namespace fp8check {

Moe layer_of(const Case& inputs);

// The variants of the contract's recipe, the reference's first.
std::vector<Quantizer> moe_quantizers(const Case& contract);

// The contract of blockscale that each product keeps.
Case moe_product_contract(const Case& contract, const char* out_dtype = "f32");

}  // namespace fp8check
