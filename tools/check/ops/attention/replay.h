// Judging attention by replay, as docs/attention-replay.md describes.
#pragma once

#include "ops/attention/judge.h"
#include "ops/attention/schedule_key.h"

namespace fp8check {

// Searches for the output's schedule, unless the case names one. Rows that none fits get the bound.
Verdict judge_by_replay(const Case& judged, const Attention& attention);

// Fills `out` with a schedule's bits.
void replay_all_rows(const Attention& attention, const AttentionSchedule& schedule, Tensor& out);

}  // namespace fp8check
