#include "attention/unseen_change.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "gemm/gemm.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// A change that should move this many of a row's elements by a step moves none once in e^10 rows.
constexpr double kUnseenSteps = 10;
// Margins for a change in one key's weight, and for changes in many that add up as noise does.
constexpr double kOneKey = 2.5, kManyKeys = 8;

// What one key does to a row when its weight changes by all of itself.
struct KeyEffect {
  double along;  // in the direction in question
  double steps;  // by which it moves the unchanged elements, in all, if a gain hides what it can
  double most;   // the share of its weight by which two legal casts can differ
};

// along(value, gain) takes a key's v, and the gain on the row that comes nearest to that v.
using Direction = std::function<double(std::span<const double> value, double gain)>;

std::vector<KeyEffect> effects_of(const Head& head, const AttentionSchedule& schedule,
                                  const CastWeights& weights, std::span<const Interval> replayed,
                                  const UnchangedElements& rest, const Direction& along) {
  const Format& format = format_of(head.contract().weights);
  const double least_normal = pow2(format.min_exponent()) / schedule.p_scale;
  // A maximum that no other key can stand in for has the weight p_scale itself in every kernel.
  const double room = largest(head.contract().weights) / schedule.p_scale;
  const bool sure_maximum =
      is_fp8(head.contract().weights) &&
      std::ranges::count_if(weights.exact(), [&](float w) { return w * room * 1.1 >= 1; }) == 1;

  std::vector<double> row, per_step;
  for (size_t d = 0; d < replayed.size(); ++d) {
    row.push_back(rest.steps[d] > 0 ? replayed[d].value : 0);
    per_step.push_back(rest.steps[d] > 0 ? 1 / rest.steps[d] : 0);
  }
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0x1p-1000);
  std::vector<KeyEffect> effects;
  std::vector<double> value(row.size());
  for (int64_t j = 0; j < weights.keys().size(); ++j) {
    head.value(weights.keys().begin + j, value.data());
    for (double& x : value) x *= head.v_scale();
    const double gain = std::inner_product(row.begin(), row.end(), value.begin(), 0.0) / squares;
    double steps = 0;
    for (size_t d = 0; d < row.size(); ++d) steps += std::abs(value[d] - gain * row[d]) * per_step[d];
    const double w = weights.exact()[j];
    const double cast = w == 1 && sure_maximum ? 0 : w < 2 * least_normal ? 1 : pow2(-format.fraction_bits);
    const double share = w / weights.total();
    effects.push_back({share * along(value, gain), share * steps, cast + 0x1p-9});
  }
  return effects;
}

// Keys that act mostly in the direction in question may move as far as their casts can. The others
// move it no more than the worst of them would, if it alone caused all the steps that can be there.
double most_along(std::vector<KeyEffect> effects, const UnchangedElements& rest) {
  const auto ratio = [](const KeyEffect& key) { return key.along / (key.steps + 0x1p-1000); };
  std::ranges::sort(effects, std::greater(), ratio);
  // The mean ratio of each key and all later ones.
  std::vector<double> means(effects.size());
  KeyEffect later{};
  for (size_t j = effects.size(); j-- > 0;) {
    later = {later.along + effects[j].along, later.steps + effects[j].steps, 0};
    means[j] = ratio(later);
  }
  const double steps = kUnseenSteps + 2 * rest.moved;
  double least = INFINITY, free = 0;
  for (size_t j = 0; j < effects.size(); ++j) {
    least = std::min(least, free + steps * std::max(kOneKey * ratio(effects[j]), kManyKeys * means[j]));
    free += effects[j].most * effects[j].along;
  }
  return std::min(least, free);
}

}  // namespace

double unseen_change(const Head& head, const AttentionSchedule& schedule, const CastWeights& weights,
                     std::span<const Interval> replayed, const UnchangedElements& rest,
                     int64_t column) {
  const double own = replayed[column].value;
  double magnitudes = 0;
  const std::vector<KeyEffect> effects =
      effects_of(head, schedule, weights, replayed, rest, [&](auto value, double gain) {
        return std::max(std::abs(value[column]), std::abs(value[column] - gain * own));
      });
  for (const KeyEffect& key : effects) magnitudes += key.along;
  // Rounded partials err by column, whatever the weights do.
  const Dtype partials = head.contract().partials;
  return most_along(effects, rest) + magnitudes * ulp_at(partials, 1) / 2;
}

double unseen_gain(const Head& head, const AttentionSchedule& schedule, const CastWeights& weights,
                   std::span<const Interval> replayed, const UnchangedElements& rest) {
  double sums = 0, magnitudes = 0;
  for (const Interval& x : replayed) sums += std::abs(x.value);
  const float* weight = weights.exact().data();
  const std::vector<KeyEffect> effects =
      effects_of(head, schedule, weights, replayed, rest, [&](auto value, double gain) {
        for (const double x : value) magnitudes += std::abs(x) * *weight / weights.total();
        ++weight;
        // A kernel that sums its cast weights divides by the change too.
        return std::max(std::abs(gain), std::abs(gain - 1));
      });
  return most_along(effects, rest) +
         least_unseen_gain(head.contract(), weights.keys().size(), sums / magnitudes);
}

double least_unseen_gain(const AttentionContract& contract, int64_t keys, double alike) {
  constexpr double kExponentials = 0x1p-12;
  const double partials = ulp_at(contract.partials, 1) / 2;
  if (!is_fp8(contract.weights)) return kExponentials + partials;
  // A narrow unit cuts each product toward zero, by 2^-14 of its running sum on average.
  const auto run = static_cast<double>(contract.promoted ? std::min(keys, kPromotion) : keys);
  return kExponentials + partials + 0x1p-14 * run * (0.2 + 0.7 * alike);
}

}  // namespace fp8check
