#include "attention/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "fast/vectorised.h"
#include "gemm/gemm.h"
#include "numerics/exp2.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Accumulation = AttentionSchedule::Accumulation;
using Division = AttentionSchedule::Division;
using Log2e = AttentionSchedule::Log2e;
using VScale = AttentionSchedule::VScale;

// The sum of the lanes that differ from `lane` only in these bits.
float add_lanes(std::span<const float> lanes, std::span<const int> bits, size_t lane = 0) {
  if (bits.empty()) return lanes[lane];
  const std::span<const int> earlier = bits.first(bits.size() - 1);
  return add_lanes(lanes, earlier, lane) + add_lanes(lanes, earlier, lane | 1U << bits.back());
}

size_t lane_mask(const AttentionSchedule& schedule) {
  size_t mask = 0;
  for (const int bit : schedule.lane_bits) mask |= 1U << bit;
  return mask;
}

// Replaces each x by 2^x.
void raise_two(const AttentionSchedule& schedule, float* x, int64_t count) {
  if (schedule.approximate_exp2) {
    fast::for_each_index(
        count, [x, unit = schedule.special_functions](int64_t i) { x[i] = unit->ex2_ftz(x[i]); });
  } else {
    fast::for_each_index(count, [x](int64_t i) { x[i] = static_cast<float>(two_to(x[i])); });
  }
}

// One chain on a unit, from c. Each value is exact in its format.
float chain(const Unit& unit, const std::array<Dtype, 2>& formats, std::span<const double> a,
            std::span<const double> b, float c) {
  std::array codes{Tensor(formats[0], {std::ssize(a)}), Tensor(formats[1], {std::ssize(b)})};
  for (int64_t k = 0; k < std::ssize(a); ++k) {
    codes[0].set_value(k, a[k]);
    codes[1].set_value(k, b[k]);
  }
  return std::bit_cast<float>(dot(unit, {formats[0], codes[0].data()},
                                  {formats[1], codes[1].data()}, std::ssize(a), Dtype::f32,
                                  std::bit_cast<uint32_t>(c)));
}

}  // namespace

Tiling::Splits Tiling::splits_of(int64_t keys, KeyRange visible) const {
  const int64_t step = std::max<int64_t>(tile, 1);
  const int64_t origin = splits_window ? visible.begin / step * step : 0;
  const int64_t multiple = split_multiple > 0 ? split_multiple : step;
  const int64_t share = splits > 0 && !interleaved ? ceil_div(keys - origin, splits) : 1;
  const int64_t length = std::min(round_up(std::max(share, kLeastTile), multiple), keys - origin);
  const int64_t pieces = ceil_div(keys - origin, length);
  return {origin, length, splits > 0 ? std::min(splits, pieces) : pieces};
}

std::vector<Tiling::Tile> Tiling::tiles_of(int64_t keys, KeyRange visible) const {
  std::vector<Tile> tiles;
  if (visible.size() == 0) return tiles;
  const auto [origin, length, count] = splits_of(keys, visible);
  const int64_t step = tile > 0 ? tile : length;
  for (int64_t split = 0; split < count; ++split) {
    const auto earlier = std::ssize(tiles);
    for (int64_t piece = origin + split * length; piece < visible.end; piece += count * length) {
      const int64_t end = std::min(piece + length, keys);
      for (int64_t begin = piece; begin < end; begin += step) {
        const KeyRange own{begin, std::min(begin + step, end)};
        if (own.within(visible).size() > 0) tiles.push_back({own, false});
      }
    }
    if (descending) std::reverse(tiles.begin() + earlier, tiles.end());
    if (!tiles.empty()) tiles.back().ends_split = true;
  }
  return tiles;
}

std::string fault_of(const AttentionSchedule& schedule, const AttentionContract& contract) {
  const bool chained = schedule.accumulation == Accumulation::chained;
  const int64_t tile = schedule.tiling.tile;
  const bool own_p_scale = schedule.p_scale == contract.p_scale &&
                           schedule.p_scale_per_tile == contract.p_scale_per_tile;
  if (!own_p_scale && !(contract.any_p_scale && schedule.p_scale >= kLeastSafePScale &&
                        schedule.p_scale <= largest(contract.weights))) {
    return "its p_scale must be one that the contract's p_scale allows";
  }
  if (schedule.special_functions == nullptr &&
      (schedule.approximate_exp2 || schedule.division == Division::approximate)) {
    return "this arch has no model of its approximate exp2 and division";
  }
  if (tile % kLeastTile != 0) return "its tile must be a multiple of 16";
  // Another length would leave a short tile at the end of every piece.
  const Tiling& tiling = schedule.tiling;
  if (tiling.splits == 0 || tiling.interleaved) {
    const int64_t piece = tiling.split_multiple > 0 ? tiling.split_multiple : tile;
    if (piece == 0 || piece % kLeastTile != 0) return "its split_multiple must be a multiple of 16";
  }
  if (schedule.p_scale_per_tile && chained) return "sums:chained needs one p_scale for all tiles";
  if (schedule.v_scale == VScale::after_round && !contract.late_v_scale) {
    return "it needs v_scale_at=after-round";
  }
  if (contract.promoted && is_narrow(schedule.value_unit) &&
      (chained || tile == 0 || tile > kPromotion)) {
    return "it keeps over 128 keys in the tensor core's low-precision accumulator, which needs "
           "accumulate=fast";
  }
  return "";
}

int64_t narrow_run(const AttentionSchedule& schedule, int64_t keys, KeyRange visible) {
  if (!is_narrow(schedule.value_unit)) return 0;
  int64_t run = 0, longest = 0;
  for (const Tiling::Tile& tile : schedule.tiling.tiles_of(keys, visible)) {
    run += tile.keys.within(visible).size();
    longest = std::max(longest, run);
    if (tile.ends_split || schedule.accumulation != Accumulation::chained) run = 0;
  }
  return longest;
}

WeightCast::WeightCast(Dtype dtype)
    : least_normal_(static_cast<float>(pow2(format_of(dtype).min_exponent()))),
      steps_(static_cast<float>(pow2(23 - format_of(dtype).fraction_bits))),
      largest_(static_cast<float>(largest(dtype))) {}

RowReplay::Factors RowReplay::factors_of(const Head& head, const AttentionSchedule& schedule,
                                         const Query& query) {
  // What the contract has already applied to q is left out.
  const AttentionContract& contract = head.contract();
  const double log2e =
      contract.prescale == AttentionContract::Prescale::q ? 1 : std::numbers::log2e;
  const auto f32_log2e = static_cast<float>(log2e);
  auto softmax_scale = static_cast<float>(
      contract.prescale == AttentionContract::Prescale::none ? contract.softmax_scale : 1);
  // Rounded scores are scaled before their second rounding, and log2(e) must come after it.
  const Log2e place = contract.scores == Dtype::f32 || schedule.log2e == Log2e::difference
                          ? schedule.log2e
                          : Log2e::logit;
  if (place == Log2e::softmax_scale) softmax_scale = static_cast<float>(softmax_scale * log2e);
  const auto k_scale = static_cast<float>(head.k_scale());
  const float scale = schedule.scales == AttentionSchedule::Scales::qk_first
                          ? query.q_scale * k_scale * softmax_scale
                          : softmax_scale * query.q_scale * k_scale;
  if (place == Log2e::logit) return {.first = scale, .last = f32_log2e};
  if (place == Log2e::difference) return {.last = scale, .base = f32_log2e};
  return {.last = place == Log2e::scales ? scale * f32_log2e : scale};
}

RowReplay::RowReplay(const Head& head, const AttentionSchedule& schedule, const Query& query,
                     std::span<const float> dots, int64_t columns)
    : head_(head),
      schedule_(schedule),
      keys_(query.keys),
      dots_(dots),
      factors_(factors_of(head, schedule, query)),
      sums_(columns),
      lanes_(lane_mask(schedule) + 1),
      row_sums_(columns) {
  if (const Dtype format = head.contract().scores; format != Dtype::f32) {
    float& scale = schedule.log2e == Log2e::difference ? factors_.last : factors_.first;
    for (const float dot : dots) {
      const float scaled = static_cast<float>(round_to(format, dot)) * scale;
      scores_.push_back(static_cast<float>(round_to(format, scaled)));
    }
    scale = 1;
  }
  if (keys_.size() > 0) row_top_ = top_of(keys_);
}

std::span<const float> RowReplay::dots_of(KeyRange keys) const {
  return (scores_.empty() ? dots_ : std::span(scores_))
      .subspan(keys.begin - keys_.begin, keys.size());
}

// Of two tops, the one with the greater logit.
float RowReplay::higher(float x, float y) const {
  return factors_.last < 0 ? std::min(x, y) : std::max(x, y);
}

float RowReplay::top_of(KeyRange keys) const {
  const float sign = (factors_.first < 0) != (factors_.last < 0) ? -1 : 1;
  return sign * fast::greatest(dots_of(keys), sign) * factors_.first;
}

// The factor that takes weights from one maximum to a greater one.
float RowReplay::rescale(float from, float to) const {
  const float last = factors_.last;
  float x = (schedule_.rescales_by_dots ? (from - to) * last : from * last - to * last);
  x *= factors_.base;
  raise_two(schedule_, &x, 1);
  return x;
}

void RowReplay::exponentiate(std::span<const float> dots, float* weights) const {
  const float maximum = top_ * factors_.last;
  fast::for_each_index(std::ssize(dots), [=, by = factors_, fused = schedule_.fused](int64_t j) {
    const float x = dots[j] * by.first;
    weights[j] = (fused ? std::fma(x, by.last, -maximum) : x * by.last - maximum) * by.base;
  });
  raise_two(schedule_, weights, std::ssize(dots));
}

// Adds each weight times `factor`.
void RowReplay::add_to_total(std::span<const float> weights, float factor) {
  const size_t mask = lanes_.size() - 1;
  // A lane's first weight has no bit outside the mask.
  for (size_t j = 0; j <= mask; ++j) {
    if ((j & ~mask) != 0) continue;
    const float first = j < weights.size() ? weights[j] * factor : 0;
    lanes_[j] = schedule_.lanes_keep_totals ? std::fma(lanes_[j], rescale_, first) : first;
  }
  for (size_t j = 0; j < weights.size(); ++j) {
    if ((j & ~mask) != 0) lanes_[j & mask] += weights[j] * factor;
  }
  const float sum = add_lanes(lanes_, schedule_.lane_bits);
  total_ = schedule_.lanes_keep_totals ? sum : std::fma(total_, rescale_, sum);
}

void RowReplay::weigh(KeyRange tile, std::span<float> weights, std::span<float> sums) {
  const KeyRange seen = tile.within(keys_);
  const float old_top = top_;
  top_ = has_keys_ ? higher(old_top, top_of(seen)) : top_of(seen);
  rescale_ = !has_keys_ ? 0 : top_ == old_top ? 1 : rescale(old_top, top_);
  has_keys_ = true;

  std::ranges::fill(weights, 0);
  exponentiate(dots_of(seen), &weights[seen.begin - tile.begin]);
  p_scale_ = static_cast<float>(schedule_.p_scale);
  if (schedule_.p_scale_per_tile) p_scale_ /= std::max(fast::greatest(weights), 1e-9F);
  if (!schedule_.totals_casts) add_to_total(weights, 1);
  fast::for_each_index(std::ssize(weights),
                       [weights, p_scale = p_scale_, cast = WeightCast(head_.contract().weights)](
                           int64_t j) { weights[j] = cast(weights[j] * p_scale); });
  if (schedule_.totals_casts) add_to_total(weights, 1 / p_scale_);

  if (schedule_.accumulation != Accumulation::chained) return std::ranges::fill(sums, 0), void();
  fast::for_each_index(std::ssize(sums), [sums, own = sums_.data(), by = rescale_](int64_t d) {
    sums[d] = own[d] * by;
  });
}

void RowReplay::add(std::span<const float> sums) {
  // A chain's sums keep their p_scale until the end.
  if (schedule_.accumulation == Accumulation::chained)
    return sums_.assign(sums.begin(), sums.end());
  fast::for_each_index(std::ssize(sums),
                       [sums, own = sums_.data(), by = rescale_, inverse = 1 / p_scale_,
                        fused = schedule_.accumulation == Accumulation::promoted](int64_t d) {
                         const float products = sums[d] * inverse;
                         own[d] = fused ? std::fma(own[d], by, products) : own[d] * by + products;
                       });
}

void RowReplay::end_split() {
  if (!has_keys_) return;
  const float factor = top_ == row_top_ ? 1 : rescale(top_, row_top_);
  float weight = factor;
  if (schedule_.merge == AttentionSchedule::Merge::outputs) {
    for (float& sum : sums_) sum = divided(sum, total_);
    weight *= total_;
  }
  fast::for_each_index(std::ssize(sums_),
                       [weight, own = sums_.data(), all = row_sums_.data()](int64_t d) {
                         all[d] = std::fma(own[d], weight, all[d]);
                       });
  row_total_ = std::fma(total_, factor, row_total_);
  has_keys_ = false;
  total_ = 0;
  std::ranges::fill(sums_, 0);
  std::ranges::fill(lanes_, 0);
}

float RowReplay::divided(float x, float y) const {
  if (schedule_.division == Division::approximate)
    return schedule_.special_functions->div_full(x, y);
  return schedule_.division == Division::ieee ? x / y : x * (1 / y);
}

std::vector<float> RowReplay::outputs() const {
  std::vector<float> outputs = row_sums_;
  if (keys_.size() == 0) return outputs;
  const auto v_scale = static_cast<float>(head_.v_scale());
  const float p_scale = schedule_.accumulation == Accumulation::chained ? p_scale_ : 1;
  const float scale = v_scale / p_scale;
  for (float& x : outputs) {
    switch (schedule_.v_scale) {
      case VScale::last:
        x = divided(x, row_total_) * scale;
        break;
      case VScale::first:
        x = divided(x * scale, row_total_);
        break;
      case VScale::reciprocal:
        x *= divided(scale, row_total_);
        break;
      case VScale::after_round:
        x = static_cast<float>(round_to(head_.contract().out, divided(x, row_total_) / p_scale));
        x *= v_scale;
    }
  }
  return outputs;
}

std::vector<float> replay(const Head& head, const AttentionSchedule& schedule, const Query& query) {
  const Attention& all = head.attention();
  std::vector<float> dots;
  std::vector<double> key(all.d());
  for (int64_t j = query.keys.begin; j < query.keys.end; ++j) {
    head.key(j, key.data());
    dots.push_back(chain(schedule.logit_unit, all.logit_formats(), query.values, key, 0));
  }

  RowReplay row(head, schedule, query, dots, all.value_d());
  std::vector<float> sums(all.value_d());
  for (const auto& [tile, ends_split] : schedule.tiling.tiles_of(head.keys(), query.keys)) {
    std::vector<float> weights(tile.size());
    row.weigh(tile, weights, sums);
    std::vector<double> values(tile.size() * all.value_d());
    for (int64_t j = 0; j < tile.size(); ++j)
      head.value(tile.begin + j, &values[j * all.value_d()]);
    for (int64_t d = 0; d < all.value_d(); ++d) {
      std::vector<double> column;
      for (int64_t j = 0; j < tile.size(); ++j) column.push_back(values[j * all.value_d() + d]);
      sums[d] = chain(schedule.value_unit, all.value_formats(),
                      std::vector<double>(weights.begin(), weights.end()), column, sums[d]);
    }
    row.add(sums);
    if (ends_split) row.end_split();
  }
  return row.outputs();
}

}  // namespace fp8check
