// Finding the schedule that gave an output, from a few of its rows.
#pragma once

#include "fast/attention_replay.h"
#include "ops/attention/schedule_key.h"

namespace fp8check {

// The codes of a row of the output, by its position in [B, Sq, Hq].
std::vector<uint32_t> codes_of_row(const Tensor& out, int64_t position);

// Whether another tiling would show in this row, and V is dense enough to tell that from a fault.
bool shows_tiling(const Head& head, const Query& query, const Unit& logit_unit);

struct FoundSchedule {
  AttentionSchedule schedule;
  bool shows_logit_unit = false;  // whether it is narrow
  bool never_promotes = false;    // it breaks the contract so, and no legal one fits
};

// The units, the tiling and the p_scale with which these rows come near the output, up to a gain or
// a few elements of each. The rest is as in `like`. `thorough` adds the rare tiles and splits.
std::optional<FoundSchedule> find_schedule(const Head& head, std::span<const int64_t> rows,
                                           const Tensor& out, const ScheduleSpace& space,
                                           const AttentionSchedule& like, bool thorough);

}  // namespace fp8check
