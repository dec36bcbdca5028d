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

// Throws Error unless both are positive multiples of 128.
void check_moe_widths(int64_t hidden, int64_t inner);

// As Operation::lengths and Operation::cropped.
Shape moe_lengths(const Case& inputs);
std::optional<Case> cropped_moe(const Case& inputs, size_t axis, int64_t first, int64_t length);

}  // namespace fp8check
