#include "attention/cast_weights.h"

#include <numbers>
#include <numeric>

#include "fast/vectorised.h"
#include "numerics/exp2.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// A tile whose maximum is under this adds nothing that an output shows.
constexpr float kFaintest = 0x1p-100F;

// The share by which the rescalings and the sums can move a weight, or the sum of them all.
double drift_of(const CastWeights& row) {
  return row.doubt() + kRoundoff * std::sqrt(static_cast<double>(row.keys().size()));
}

}  // namespace

CastWeights::CastWeights(const Head& head, const Query& query, std::span<const float> dots)
    : head_(head), keys_(query.keys), exact_(dots.size()) {
  std::vector<float> scores;
  double scale = query.scale * std::numbers::log2e;
  if (head.contract().scores != Dtype::f32) {
    for (const float dot : dots) {
      scores.push_back(static_cast<float>(head.logit(query, dot) * std::numbers::ln2));
    }
    dots = scores;
    scale = std::numbers::log2e;
  }
  const float sign = scale < 0 ? -1 : 1;
  const double top = fast::greatest(dots, sign) * std::abs(scale);
  fast::for_each_index(keys_.size(), [=, to = exact_.data()](int64_t j) {
    to[j] = static_cast<float>(two_to(dots[j] * scale - top));
  });
  total_ = fast::fold_over(keys_.size(),
                           [w = exact_.data()](int64_t j) { return std::array{double{w[j]}}; })[0];
  doubt_ = kRoundoff * (3 * std::abs(top) + 24);
}

std::vector<float> CastWeights::cast(const AttentionSchedule& schedule, double nudge) const {
  std::vector<float> casts(exact_.size());
  const std::vector<Tiling::Tile> tiles = schedule.tiling.tiles_of(head_.keys(), keys_);
  fast::vectorised([&, cast = WeightCast(head_.contract().weights)] {
    float top = kFaintest;
    for (const auto& [tile, ends_split] : tiles) {
      const KeyRange seen = tile.within(keys_);
      const std::span own(&exact_[seen.begin - keys_.begin], seen.size());
      top = std::max(schedule.p_scale_per_tile ? kFaintest : top, fast::greatest_here(own));
      const auto up = static_cast<float>(schedule.p_scale * nudge / top);
      const auto down = static_cast<float>(top / schedule.p_scale);
      float* to = &casts[seen.begin - keys_.begin];
      for (size_t j = 0; j < own.size(); ++j) to[j] = cast(own[j] * up) * down;
      if (ends_split) top = kFaintest;
    }
  });
  return casts;
}

double CastWeights::cast_share(const AttentionSchedule& schedule) const {
  const std::vector<float> casts = cast(schedule);
  return std::accumulate(casts.begin(), casts.end(), 0.0) / total_;
}

std::vector<std::vector<Interval>> with_any_f32(const Head& head, const AttentionSchedule& schedule,
                                                std::span<const CastWeights> rows,
                                                std::span<const std::vector<float>> replayed) {
  const int64_t columns = head.attention().value_d();
  // How far each weight can move, as a share of its row's total: by a cast that is in doubt, and by
  // its drift.
  std::vector<std::vector<float>> moves;
  KeyRange keys{head.keys(), 0};
  for (const CastWeights& row : rows) {
    keys = {std::min(keys.begin, row.keys().begin), std::max(keys.end, row.keys().end)};
    const std::vector<float> low = row.cast(schedule, 1 - row.doubt());
    float* high = moves.emplace_back(row.cast(schedule, 1 + row.doubt())).data();
    fast::for_each_index(row.keys().size(), [=, low = low.data(), drift = drift_of(row),
                                             share = 1 / row.total()](int64_t j) {
      high[j] = static_cast<float>((high[j] - low[j] + high[j] * drift) * share);
    });
  }

  std::vector<float> radii(rows.size() * columns), magnitudes(columns);
  std::vector<double> value(columns);
  fast::vectorised([&] {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      head.value(key, value.data());
      for (int64_t d = 0; d < columns; ++d) magnitudes[d] = static_cast<float>(std::abs(value[d]));
      for (size_t i = 0; i < rows.size(); ++i) {
        const KeyRange own = rows[i].keys();
        if (key < own.begin || key >= own.end) continue;
        const float move = moves[i][key - own.begin];
        float* __restrict radius = &radii[i * columns];
        for (int64_t d = 0; d < columns; ++d) radius[d] += move * magnitudes[d];
      }
    }
  });

  std::vector<std::vector<Interval>> intervals(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    for (int64_t d = 0; d < columns; ++d) {
      const double x = replayed[i][d];
      const double radius =
          radii[i * columns + d] * std::abs(head.v_scale()) + std::abs(x) * drift_of(rows[i]);
      intervals[i].push_back({x, x - radius, x + radius});
    }
  }
  return intervals;
}

}  // namespace fp8check
