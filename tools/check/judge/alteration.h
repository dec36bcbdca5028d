// Telling a replayed row that was changed afterwards from one that took another legal schedule.
// Another schedule moves all of a row's elements, each in its own way.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "layer/interval.h"

namespace fp8check {

// A row is the replayed one, but for a few elements or but for a gain.
struct Alteration {
  std::vector<int64_t> columns;  // empty if it is a gain
  double gain = 1;               // of those that fit, the nearest to one
};

// With fewer elements than this, a row has too few to show that the rest of it is unchanged.
constexpr int64_t kLeastAlteredColumns = 16;

// The values that round to a code.
Interval values_of_code(Dtype dtype, uint32_t code);

// The columns of `got` that hold no rounding of `replayed` times the gain.
std::vector<int64_t> misfit_columns(Dtype dtype, std::span<const uint32_t> got,
                                    std::span<const Interval> replayed, double gain = 1);

// `replayed` is before the output's rounding, and a gain may come before that or after it. There is
// no alteration if every element fits, if over one in 16 fits under no gain, or if the gain is
// within `least_gain` of one.
std::optional<Alteration> alteration_of(Dtype dtype, std::span<const uint32_t> got,
                                        std::span<const Interval> replayed, double least_gain);

}  // namespace fp8check
