// Searching the patterns for the few that tell two ways of quantizing apart.
#pragma once

#include "ops/quant/probes/patterns.h"

namespace fp8check {

// For every two recipes that any pattern can tell apart, one that does.
BlockPatterns distinguishing_inputs(const QuantContract& setting);

// For every two ways of writing x * F / amax, inputs that get different codes or scales; and inputs
// that a second rounding tips, however approximate the division.
BlockPatterns hard_quotients(const QuantContract& setting,
                             const std::vector<Quantizer>& quantizers);

}  // namespace fp8check
