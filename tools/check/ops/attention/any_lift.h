// Judging attention under p_scale=any. docs/attention-bound.md derives it.
#pragma once

#include "ops/attention/keys.h"

namespace fp8check {

// Tries the bound for each kind of lift, the tightest first. If the output rules out some kinds,
// Verdict::recipes names the others, so that a run can be held to one of them.
Verdict judge_any_lift(const Attention& attention, const Tensor& out, const LogitUnits& units);

}  // namespace fp8check
