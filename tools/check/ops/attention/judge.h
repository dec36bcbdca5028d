#pragma once

#include "attention/bound.h"
#include "fp8check/report.h"
#include "judge/comparison.h"
#include "ops/attention/contract.h"

namespace fp8check {

constexpr const char* kWiderWeights = "wider than e4m3";  // in Verdict::weights

// `out` is [B, Sq, Hq, D].
Verdict judge_attention(const Attention& attention, const Tensor& out, const LogitUnits& units);

// The codes that an element may have. `got` matters only where the exact value is not finite.
AllowedCodes allowed_codes(const AttentionEstimate& element, Dtype dtype, uint64_t got);

}  // namespace fp8check
