// Judging attention by replay, as docs/attention.md#schedules describes.
//
// A schedule is only a model of how splits are merged. Captures of kernels with splits differ from
// it in up to about 0.1% of their 16-bit elements, and so do those of torch's memory-efficient
// kernel. With an f32 output, most elements of vLLM's split kernel differ.
#pragma once

#include "ops/attention/judge.h"
#include "ops/attention/schedule_key.h"

namespace fp8check {

// Searches for the output's schedule, unless the case names one. Rows that none fits get the bound.
Verdict judge_by_replay(const Case& judged, const Attention& attention);

// Fills `out` with a schedule's bits.
void replay_all_rows(const Attention& attention, const AttentionSchedule& schedule, Tensor& out);

}  // namespace fp8check
