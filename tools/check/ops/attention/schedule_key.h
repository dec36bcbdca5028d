// Attention's schedules as text, and what a contract lets them use.
#pragma once

#include <optional>
#include <string>

#include "attention/schedule.h"
#include "core/contract.h"

namespace fp8check {

Key schedule_key();

// The hardware that a case's schedules may run on.
struct ScheduleSpace {
  explicit ScheduleSpace(const Case& contract);

  // The demanded one, or else the fastest, is first. Neither list is empty.
  std::vector<Unit> logit_units, value_units;
  AttentionSchedule built_in;  // the defaults, on the first of each
  bool is_gpu;

  // Whether its bits are those of the hardware, and no stand-in's.
  [[nodiscard]] bool is_modelled(const AttentionSchedule& schedule) const;
  // Whether, on a GPU, a matrix unit or the special functions have no bit-exact model.
  [[nodiscard]] bool has_stand_ins(const AttentionSchedule& schedule) const;
};

// The key's value for a schedule: its units and its tile, and whatever else is not the default.
std::string describe(const AttentionSchedule& schedule, const ScheduleSpace& space);

// The schedule with the parts that such a text gives. Throws Error.
AttentionSchedule with_parts(AttentionSchedule schedule, const std::string& text,
                             const ScheduleSpace& space);

// The schedule that the contract names, if any. Throws Error if the contract does not allow it.
std::optional<AttentionSchedule> named_schedule(const Case& contract);

}  // namespace fp8check
