#pragma once

#include "operation.h"
#include "quantize.h"

namespace fp8check {

std::vector<Probe> moe_probes(const Plan& plan);

// The variants of the contract's recipe, the reference's first.
std::vector<Quantizer> moe_quantizers(const Case& contract);

// Throws Error unless both are positive multiples of 128.
void check_moe_widths(int64_t hidden, int64_t inner);

}  // namespace fp8check
