#include "ops/attention/shown_p_scale.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "attention/bound.h"
#include "gemm/bound.h"
#include "gemm/gemm.h"
#include "numerics/exp2.h"

namespace fp8check {
namespace {

constexpr double kPScaleStep = 0x1p-12;
constexpr double kMostLeeway = 1 + 0x1p-6;  // weights less certain than this show no cast
constexpr int64_t kMostWork = 1 << 26;      // multiply-adds, since the scalar model reads the rows

// Every row is read if this is 1, and otherwise one in this many.
int64_t row_step(const Attention& attention) {
  int64_t keys = 1;
  for (const Sequence& sequence : attention.sequences) keys = std::max(keys, sequence.keys);
  return ceil_div(attention.q.size() * keys, kMostWork);
}

// The values that round to an element, over `unit`.
MinMax before_rounding(const Tensor& out, int64_t index, double unit) {
  const double got = out.value(index) / unit;
  const double half = ulp_at(out.dtype(), out.value(index)) / 2 / std::abs(unit);
  return {got - half, got + half};
}

// An element that holds one key alone, over that key's scaled value.
struct Reading {
  double weight;
  MinMax share;  // of the denominator
  double slack;  // the most that all but the cast can add to a share as large as the exact one
};

struct RowReadings {
  double leeway;
  double maxima, others;  // the sums of their exact weights
  std::vector<Reading> readings{};
};

// Whether every key from this logit up gives the same products with the query, and so has the same
// weight in any kernel.
bool has_equal_weights(const Head& head, const Query& query, const Logits& logits, double level) {
  std::vector<double> first;
  std::vector<double> k(query.values.size());
  for (int64_t j = 0; j < query.keys.size(); ++j) {
    if (logits.values[j] < level) continue;
    head.key(query.keys.begin + j, k.data());
    std::ranges::transform(k, query.values, k.begin(), std::multiplies());
    if (first.empty()) first = k;
    if (k != first) return false;
  }
  return true;
}

// The keys whose value is not zero, for each column.
std::vector<std::vector<int64_t>> terms_of(const Head& head) {
  std::vector<double> v(head.attention().d());
  std::vector<std::vector<int64_t>> terms(v.size());
  for (int64_t key = 0; key < head.keys(); ++key) {
    head.value(key, v.data());
    for (size_t d = 0; d < v.size(); ++d) {
      if (v[d] != 0) terms[d].push_back(key);
    }
  }
  return terms;
}

class HeadReader {
 public:
  HeadReader(const Head& head, const Tensor& out) : head_(head), facts_(head), out_(out) {}

  RowReadings read(int64_t row) {
    const Query query = head_.query(row);
    const Logits logits(head_, facts_, query, head_.dots(query));
    const std::vector<int64_t> between = logits.keys_between_maxima();
    RowReadings found{logits.leeway(), static_cast<double>(logits.values.size() - between.size()),
                      0};
    if (between.empty() || !logits.finite || found.leeway > kMostLeeway ||
        !has_equal_weights(head_, query, logits, 0))
      return found;
    for (const int64_t key : between) found.others += two_to(logits.values[key]);
    if (terms_.empty()) terms_ = terms_of(head_);

    const RowEstimate bound = estimate(head_, facts_, query, logits, 0);
    std::vector<double> v(terms_.size());
    for (int64_t d = 0; d < std::ssize(v); ++d) {
      const auto key = std::ranges::lower_bound(terms_[d], query.keys.begin);
      if (std::ranges::lower_bound(terms_[d], query.keys.end) - key != 1) continue;
      const double logit = logits.values[*key - query.keys.begin];
      const AttentionEstimate& element = bound.elements[d];
      head_.value(*key, v.data());
      const double unit = v[d] * head_.v_scale();
      const int64_t index = query.row * std::ssize(v) + d;
      // The bound judges what is left out here.
      if (logit == 0 || logit < logits.faint_level() || unit == 0 ||
          !std::isfinite(element.exact + element.high + out_.value(index))) {
        continue;
      }
      found.readings.push_back(
          {two_to(logit), before_rounding(out_, index, unit), element.slack / std::abs(unit)});
    }
    return found;
  }

 private:
  const Head& head_;
  HeadFacts facts_;
  const Tensor& out_;
  std::vector<std::vector<int64_t>> terms_;
};

// The kernels whose p_scale lies in one step.
struct PScaleStep {
  MinMax p_scale;
  bool sums_casts;     // in its denominator
  int64_t uncast = 0;  // readings of this head that only a key alone in its tile explains

  // What a weight becomes, over the p_scale. The two differ if it lies on a tie.
  [[nodiscard]] std::pair<MinMax, MinMax> casts(Dtype dtype, double weight, double leeway) const {
    const auto cast = [&](double x) {
      const double y = decode(dtype, encode(dtype, x, Rounding::nearest_even, Overflow::saturate));
      return MinMax{y / p_scale.high, y / p_scale.low};
    };
    return {cast(weight * p_scale.low / leeway), cast(weight * p_scale.high * leeway)};
  }

  // How many readings are of a key that was alone in its tile, and so its own reference, if the
  // keys at the maximum have the weight `top`. Empty if some reading fits neither that nor a cast.
  [[nodiscard]] std::optional<int64_t> uncast_in(Dtype dtype, const RowReadings& row,
                                                 const MinMax& top) const {
    const MinMax total{row.maxima * (sums_casts ? top.low : 1) + row.others,
                       row.maxima * (sums_casts ? top.high : 1) + row.others};
    int64_t count = 0;
    for (const Reading& reading : row.readings) {
      const auto gives = [&](const MinMax& weight) {
        const double high = weight.high / total.low;
        const double exact = reading.weight / (row.maxima + row.others);
        const double slack = reading.slack * std::max(high / exact, 1.0);
        return weight.low / total.high - slack <= reading.share.high &&
               high + slack >= reading.share.low;
      };
      const auto [down, up] = casts(dtype, reading.weight, row.leeway);
      if (gives(down) || gives(up)) continue;
      const auto [least, most] = casts(dtype, 1, row.leeway);
      const auto own = [&](const MinMax& one) {
        return gives({reading.weight * one.low, reading.weight * one.high});
      };
      if (!own(least) && !own(most)) return std::nullopt;
      ++count;
    }
    return count;
  }

  bool explains(Dtype dtype, const RowReadings& row) {
    const auto [down, up] = casts(dtype, 1, row.leeway);
    std::optional<int64_t> fewest = uncast_in(dtype, row, down);
    if (up.low != down.low) {
      const std::optional<int64_t> other = uncast_in(dtype, row, up);
      if (other && (!fewest || other < fewest)) fewest = other;
    }
    uncast += fewest.value_or(0);
    return fewest.has_value();
  }
};

std::vector<PScaleStep> all_candidates(const AttentionContract& contract) {
  const double most = largest(contract.weights);
  std::vector<PScaleStep> all;
  for (double p_scale = contract.p_scale; p_scale < most;) {
    const double next = std::min(p_scale * (1 + kPScaleStep), most);
    for (const bool sums_casts : {false, true}) all.push_back({{p_scale, next}, sums_casts});
    p_scale = next;
  }
  return all;
}

}  // namespace

std::optional<std::vector<double>> p_scales_shown(const Attention& attention, const Tensor& out) {
  constexpr int64_t kLeastUncast = 4;
  std::vector<PScaleStep> candidates = all_candidates(attention.contract);
  const int64_t step = row_step(attention);
  bool any_readings = false;
  for (int64_t index = 0; index < std::ssize(attention.k_scales); ++index) {
    const Head head(attention, index);
    HeadReader reader(head, out);
    int64_t count = 0;
    for (PScaleStep& candidate : candidates) candidate.uncast = 0;
    for (int64_t row = head.rows() - 1; row >= 0 && !candidates.empty(); row -= step) {
      const RowReadings found = reader.read(row);
      if (found.readings.empty()) continue;
      any_readings = true;
      count += std::ssize(found.readings);
      // At most one key in 17 is alone in its tile.
      std::vector<PScaleStep> kept;
      for (PScaleStep& candidate : candidates) {
        if (candidate.explains(attention.contract.weights, found) &&
            candidate.uncast < std::max(kLeastUncast, count / 4)) {
          kept.push_back(candidate);
        }
      }
      candidates = std::move(kept);
    }
  }
  if (!any_readings) return std::nullopt;
  std::vector<double> p_scales;
  p_scales.reserve(candidates.size());
  for (const PScaleStep& candidate : candidates) {
    p_scales.push_back(std::midpoint(candidate.p_scale.low, candidate.p_scale.high));
  }
  return p_scales;
}

std::optional<double> rounding_shown(const Attention& attention, const Tensor& out) {
  if (row_step(attention) > 1) return std::nullopt;
  MinMax shared{0, INFINITY};     // the gains that every element allows
  double least_reach = INFINITY;  // the least, over elements, of the farthest gain from 1
  for (int64_t index = 0; index < std::ssize(attention.k_scales); ++index) {
    const Head head(attention, index);
    const HeadFacts facts(head);
    for (int64_t row = 0; row < head.rows(); ++row) {
      const Query query = head.query(row);
      const Logits logits(head, facts, query, head.dots(query));
      if (!logits.finite || !has_equal_weights(head, query, logits, logits.faint_level()))
        return std::nullopt;
      int64_t at = query.row * attention.d() - 1;
      for (const AttentionEstimate& x : estimate(head, facts, query, logits, 0).elements) {
        if (!std::isfinite(out.value(++at) + x.exact + x.high) || x.low * x.high <= 0) continue;
        const MinMax got = before_rounding(out, at, std::copysign(1, x.low));
        const double near = std::min(std::abs(x.low), std::abs(x.high));
        const double far = std::max(std::abs(x.low), std::abs(x.high));
        const MinMax gain{got.low / far, got.high / near};
        shared = {std::max(shared.low, gain.low), std::min(shared.high, gain.high)};
        least_reach = std::min(least_reach, std::max(1 - gain.low, gain.high - 1));
      }
    }
  }
  if (std::isinf(least_reach)) return std::nullopt;
  if (shared.low <= shared.high) return std::max(1 - shared.low, shared.high - 1);
  // Only a p_scale on a tie of its cast gives two gains, and both are then this far from 1.
  constexpr double kLeastAtATie = 1.0 / 31;
  return least_reach >= kLeastAtATie ? least_reach : 0;
}

}  // namespace fp8check
