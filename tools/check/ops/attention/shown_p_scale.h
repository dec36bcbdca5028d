// What an output shows of the factor by which a kernel multiplies its FP8 weights.
#pragma once

#include "attention/attention.h"

namespace fp8check {

// The values of p_scale, from the contract's up and in fine steps, whose casts give every element
// that holds one key between two at the maximum. Empty if there is no such element.
std::optional<std::vector<double>> p_scales_shown(const Attention& attention, const Tensor& out);

// The most by which the cast can have moved the p_scale, as a share of it. That is the output's
// gain if each row's strong keys are all alike; otherwise this is empty. The contract's p_scale is
// one that no cast moves.
std::optional<double> rounding_shown(const Attention& attention, const Tensor& out);

}  // namespace fp8check
