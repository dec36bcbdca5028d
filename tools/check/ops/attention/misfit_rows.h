// What can be said of the rows that a schedule does not give bit for bit.
#pragma once

#include "judge/alteration.h"
#include "judge/comparison.h"
#include "ops/attention/search.h"

namespace fp8check {

// A row that is a schedule's with a change that no other legal schedule explains.
struct AlteredRow {
  int64_t position;  // in [B, Sq, Hq]
  Alteration alteration;
  std::vector<AllowedCodes> allowed;
};

// Rows are given by their positions in [B, Sq, Hq].
struct MisfitRows {
  int64_t by_other_schedules = 0;  // of those that fit
  int64_t inexact = 0;             // likewise: they fit only with other f32 arithmetic
  bool shows_other_unit =
      false;  // in some, q.k is on a narrow unit and not a wide one, or the reverse
  std::vector<int64_t> unfit{};       // no schedule fits these
  std::vector<AlteredRow> altered{};  // among them
};

// Tries other f32 arithmetic on these rows of a head, and then searches for their own tilings. The
// elements of those that fit go to `comparison`. `is_exact` says that the schedule gives most of
// the case's rows bit for bit.
MisfitRows study_misfit_rows(const Head& head, std::vector<int64_t> rows, const Tensor& out,
                             const ScheduleSpace& space, const AttentionSchedule& schedule,
                             bool is_exact, Comparison& comparison);

// The most by which this row could be too large, and yet not count as altered.
double passing_gain_of(const Head& head, Query query, Dtype dtype,
                       const AttentionSchedule& schedule);

}  // namespace fp8check
