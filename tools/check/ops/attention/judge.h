// Judging attention by the bounds of docs/attention-bound.md. `out` is [B, Sq, Hq, V's head size].
#pragma once

#include "attention/bound.h"
#include "judge/comparison.h"
#include "ops/attention/operation.h"

namespace fp8check {

constexpr const char* kWiderWeights = "wider than e4m3";  // in Verdict::weights

Verdict judge_attention(const Attention& attention, const Tensor& out, const LogitUnits& units);

// For p_scale=any. Tries the bound for each kind of p_scale, the tightest first. If the output
// rules out some kinds, Verdict::recipes names the others, so that a run can be held to one of
// them.
Verdict judge_any_p_scale(const Attention& attention, const Tensor& out, const LogitUnits& units);

// Sets the verdict's unit from what a few rows say about the one that multiplied q and k, and fails
// it if that is not the one demanded.
void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict);

}  // namespace fp8check
