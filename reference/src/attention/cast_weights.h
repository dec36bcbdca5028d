// A row's weights as a tiling casts them, whatever the f32 arithmetic around the casts.
// docs/bounds.md#attention derives the limits here.
#pragma once

#include "attention/schedule.h"
#include "layer/interval.h"

namespace fp8check {

// For a row that sees some key. Every weight is relative to that of the row's maximum.
class CastWeights {
 public:
  CastWeights(const Head& head, const Query& query, std::span<const float> dots);

  [[nodiscard]] KeyRange keys() const { return keys_; }
  [[nodiscard]] const std::vector<float>& exact() const { return exact_; }
  [[nodiscard]] double total() const { return total_; }

  // The share by which two kernels' f32 arithmetic can make a weight differ before its cast.
  [[nodiscard]] double doubt() const { return doubt_; }

  // Each weight times `nudge`, as it multiplies v under the schedule's tiling and p_scale.
  [[nodiscard]] std::vector<float> cast(const AttentionSchedule& schedule, double nudge = 1) const;
  // The sum of those, over total().
  [[nodiscard]] double cast_share(const AttentionSchedule& schedule) const;

 private:
  const Head& head_;
  KeyRange keys_;
  std::vector<float> exact_;
  double total_ = 0, doubt_ = 0;
};

// What each element of some replayed rows can be with the same units and tiles, and any other f32
// arithmetic.
std::vector<std::vector<Interval>> with_any_f32(const Head& head, const AttentionSchedule& schedule,
                                                std::span<const CastWeights> rows,
                                                std::span<const std::vector<float>> replayed);

}  // namespace fp8check
