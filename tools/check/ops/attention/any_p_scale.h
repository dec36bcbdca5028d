// Judging attention under p_scale=any. docs/attention-bound.md derives it.
#pragma once

#include "ops/attention/contract.h"

namespace fp8check {

// Tries the bound for each kind of p_scale, the tightest first. If the output rules out some kinds,
// Verdict::recipes names the others, so that a run can be held to one of them.
Verdict judge_any_p_scale(const Attention& attention, const Tensor& out, const LogitUnits& units);

}  // namespace fp8check
