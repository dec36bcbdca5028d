// The probes of bmm and linear, which are made from a8w8's.
#pragma once

#include "operation.h"
#include "quantize.h"

namespace fp8check {

std::vector<Probe> bmm_probes(const Plan& plan);
std::vector<Probe> linear_probes(const Plan& plan);

// A case of linear, with the keys that its product has besides.
Case with_product_keys(Case linear);

// The ways in which linear may quantize x, the reference's first.
std::vector<Quantizer> quantizers_of(const Case& linear);

}  // namespace fp8check
