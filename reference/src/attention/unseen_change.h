// How far other legal weights can move a row in one direction, and leave the rest of it as it is.
// The limits are statistical; docs/bounds.md#attention derives them.
#pragma once

#include "attention/cast_weights.h"

namespace fp8check {

// The elements of a row that are the replay's, or nearly so.
struct UnchangedElements {
  // For each column, the least change that would surely show in it; 0 if it is not among them.
  std::vector<double> steps;
  double moved = 0;            // the sum of their distances from the replay, each in its steps
  bool shows_p_scale = false;  // other rows do, even if the contract leaves it open
};

// The most that one other element can have moved.
double unseen_change(const Head& head, const AttentionSchedule& schedule,
                     const CastWeights& weights, std::span<const Interval> replayed,
                     const UnchangedElements& rest, int64_t column);

// The most by which the row's gain can be over one, or under it, if its elements are otherwise
// unchanged.
double unseen_gain(const Head& head, const AttentionSchedule& schedule, const CastWeights& weights,
                   std::span<const Interval> replayed, const UnchangedElements& rest, bool upward);

// The part of that which needs no other weights. `alike` is the share of the products' magnitudes
// that does not cancel.
double least_unseen_gain(const AttentionContract& contract, int64_t keys, double alike = 0);

}  // namespace fp8check
