#include "attention/unseen_change.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "gemm/gemm.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// A change that should move this many of a row's elements by a step moves none once in e^10 rows.
constexpr double kUnseenSteps = 10;
// Margins for a change in one key's weight, and for changes in many that add up as noise does.
constexpr double kOneKey = 2.5, kManyKeys = 8;
// A coincidence is ruled out if its odds are under e^-20.
constexpr double kOdds = 20;
// The share by which two legal exponentials can differ.
constexpr double kExponentials = 0x1p-12;

// What one key does to a row when its weight changes by all of itself.
struct KeyEffect {
  double along;  // in the direction in question
  double steps;  // by which it moves the unchanged elements, in all, if a gain hides what it can
  double most;   // the share of its weight by which two legal kernels can differ
};

// Of a sample of the values, so that a few columns cannot decide it.
double median_of(const std::vector<int64_t>& columns, const auto& value_at) {
  std::array<double, 31> sample{};
  const size_t count = std::min(sample.size(), columns.size());
  for (size_t i = 0; i < count; ++i) sample[i] = value_at(columns[columns.size() * i / count]);
  std::nth_element(sample.begin(), sample.begin() + count / 2, sample.begin() + count);
  return sample[count / 2];
}

// How each key bears on one row.
class RowKeys {
 public:
  // along(value, gain) takes a key's v, and the gain on the row that comes nearest to that v.
  using Direction = std::function<double(std::span<const double> value, double gain)>;

  RowKeys(const Head& head, const AttentionSchedule& schedule, const CastWeights& weights,
          std::span<const Interval> row, const UnchangedElements& rest, const Direction& along)
      : weights_(weights),
        step_(ulp_at(head.contract().weights, 1)),
        room_(1.1 * largest(head.contract().weights) / schedule.p_scale),
        knows_p_scale_((rest.shows_p_scale || !head.contract().any_p_scale) &&
                       round_to(head.contract().weights, schedule.p_scale) == schedule.p_scale),
        unseen_steps_(kUnseenSteps + 2 * rest.moved) {
    const Format& format = format_of(head.contract().weights);
    const double least_normal = pow2(format.min_exponent()) / schedule.p_scale;
    // A narrow unit moves a logit further than f32 arithmetic does.
    const double legal = 2 * step_ + (head.attention().has_fp8_logits() ? 0x1p-4 : 0x1p-9);
    const bool sure_maximum = has_sure_maximum();
    std::vector<int64_t> columns;
    for (int64_t d = 0; d < std::ssize(row); ++d) {
      if (rest.steps[d] > 0 && row[d].value != 0) columns.push_back(d);
    }
    std::vector<double> value(row.size());
    for (int64_t j = 0; j < weights.keys().size(); ++j) {
      head.value(weights.keys().begin + j, value.data());
      for (double& x : value) x *= head.v_scale();
      const double gain = median_of(columns, [&](int64_t d) { return value[d] / row[d].value; });
      const auto steps_at = [&](int64_t d) {
        return std::abs(value[d] - gain * row[d].value) / rest.steps[d];
      };
      const double w = weights.exact()[j];
      const double share = w / weights.total();
      double steps = 0;
      for (const int64_t d : columns) steps += steps_at(d);
      steps =
          std::min(steps, 4 * median_of(columns, steps_at) * static_cast<double>(columns.size()));
      for (const double x : value) magnitudes_ += share * std::abs(x);
      // A subnormal weight may become zero in one kernel, and twice itself in another.
      const double most = w == 1 && sure_maximum ? 0x1p-9 : w < 2 * least_normal ? 2 : legal;
      effects_.push_back({share * along(value, gain), share * steps, most});
    }
  }

  // The sum of all the row's products' magnitudes.
  [[nodiscard]] double magnitudes() const { return magnitudes_; }

  [[nodiscard]] double root_sum_square() const {
    double squares = 0;
    for (const KeyEffect& key : effects_) squares += key.along * key.along;
    return std::sqrt(squares);
  }

  // Keys that act mostly in the direction in question may move as far as their casts can. The
  // others move it no more than the worst of them would, if it caused every step that may be
  // unseen.
  [[nodiscard]] double most_along() const {
    const auto ratio = [](const KeyEffect& key) { return key.along / (key.steps + 0x1p-1000); };
    std::vector<KeyEffect> keys = effects_;
    std::ranges::sort(keys, std::greater(), ratio);
    std::vector<double> means(keys.size());  // of each key's ratio and all later ones
    KeyEffect later{};
    for (size_t j = keys.size(); j-- > 0;) {
      later = {later.along + keys[j].along, later.steps + keys[j].steps, 0};
      means[j] = ratio(later);
    }
    double least = INFINITY, free = 0;
    for (size_t j = 0; j < keys.size(); ++j) {
      const double worst = std::max(kOneKey * ratio(keys[j]), kManyKeys * means[j]);
      least = std::min(least, free + unseen_steps_ * worst);
      free += keys[j].most * keys[j].along;
    }
    return std::min(least, free);
  }

  // The share by which all of the casts can move together, which is a pure gain. `own_error` is
  // the share by which the replay's casts err on average.
  [[nodiscard]] double common_move(bool upward, bool per_tile, double own_error) const {
    const double farthest = step_ / 2 + own_error;
    // Weights of one size are cast alike, so each size counts as a few keys at most.
    constexpr double kMostOfASize = 8;
    std::map<int, std::pair<double, double>>
        sizes;  // the squares of their steps, and those that show
    for (size_t j = 0; j < effects_.size(); ++j) {
      const auto size = static_cast<int>(-8 * std::log2(std::max(weights_.exact()[j], 0x1p-30F)));
      const double square = std::pow(step_ * effects_[j].steps / unseen_steps_, 2);
      sizes[size].first += square;
      sizes[size].second += std::min(square, 1.0);
    }
    double odds = 0, best = 0, showing = 0;
    for (const auto& [size, sums] : sizes) {
      const double own = std::log(std::max(1.0, sums.first)) / 2;
      odds += own;
      best = std::max(best, own);
      showing += std::min(sums.second, kMostOfASize);
    }
    // In a row of few keys, unrelated casts can err alike by chance.
    if (!has_sure_maximum() && odds - best < kOdds) return farthest;
    // A slightly different p_scale, or maximum, can leave every weight with its code.
    const double slight = std::min(farthest, step_ * kOdds / showing);
    if (!knows_p_scale_ || per_tile) return slight;
    double most = 0;
    for (const float w : weights_.exact()) {
      if (w * room_ < 1) continue;
      const double apart = (w / std::exp2(std::round(std::log2(w))) - 1) * (upward ? 1 : -1);
      if (apart <= slight) most = std::max(most, apart);
    }
    return most;
  }

 private:
  // Whether the maximum has the same cast in every kernel, since p_scale leaves no room for another
  // key to stand in for it.
  [[nodiscard]] bool has_sure_maximum() const {
    return knows_p_scale_ &&
           std::ranges::count_if(weights_.exact(), [&](float w) { return w * room_ >= 1; }) == 1;
  }

  const CastWeights& weights_;
  double step_;         // of a cast, as a share of the weight
  double room_;         // by which a weight may exceed 1 and still fit its format
  bool knows_p_scale_;  // and the cast does not round it
  double unseen_steps_;
  double magnitudes_ = 0;
  std::vector<KeyEffect> effects_;
};

}  // namespace

double unseen_change(const Head& head, const AttentionSchedule& schedule,
                     const CastWeights& weights, std::span<const Interval> replayed,
                     const UnchangedElements& rest, int64_t column) {
  const double own = replayed[column].value;
  const RowKeys keys(head, schedule, weights, replayed, rest, [&](auto value, double gain) {
    return std::max(std::abs(value[column]), std::abs(value[column] - gain * own));
  });
  // A unit's cuts and rounded partials err by column, whatever the weights do.
  const double sums = (is_fp8(head.contract().weights) ? 0x1p-9 : 0x1p-18) +
                      2 * ulp_at(head.contract().partials, 1);
  return keys.most_along() + sums * keys.root_sum_square() + kExponentials * std::abs(own);
}

double unseen_gain(const Head& head, const AttentionSchedule& schedule, const CastWeights& weights,
                   std::span<const Interval> replayed, const UnchangedElements& rest, bool upward) {
  // A kernel that sums its cast weights divides by the change too.
  const RowKeys keys(head, schedule, weights, replayed, rest, [](auto /*value*/, double gain) {
    return std::max(std::abs(gain), std::abs(gain - 1));
  });
  double sums = 0;
  for (const Interval& x : replayed) sums += std::abs(x.value);
  const double own_error = std::abs(weights.cast_share(schedule) - 1);
  // A p_scale for each tile is the format's largest value in most rows.
  const bool per_tile =
      schedule.p_scale_per_tile ||
      (head.contract().any_p_scale && schedule.p_scale == largest(head.contract().weights));
  const double common = keys.common_move(upward, per_tile, own_error);
  // A narrow unit's logits can change the denominator and leave every cast as it is.
  const double logits =
      head.attention().has_fp8_logits() ? 0x1p10 * weights.doubt() * (1 - 1 / weights.total()) : 0;
  const double floor =
      least_unseen_gain(head.contract(), weights.keys().size(), sums / keys.magnitudes());
  return keys.most_along() + common + std::max(logits, floor);
}

double least_unseen_gain(const AttentionContract& contract, int64_t keys, double alike) {
  const double partials = ulp_at(contract.partials, 1) / 2;
  if (!is_fp8(contract.weights)) return kExponentials + partials;
  // A narrow unit cuts each product toward zero, by 2^-14 of its running sum on average.
  const auto run = static_cast<double>(contract.promoted ? std::min(keys, kPromotion) : keys);
  return kExponentials + partials + 0x1p-14 * run * (0.2 + 0.7 * alike);
}

}  // namespace fp8check
