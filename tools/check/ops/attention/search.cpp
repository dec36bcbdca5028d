#include "ops/attention/search.h"

#include <map>
#include <ranges>
#include <set>

#include "attention/cast_weights.h"
#include "fast/vectorised.h"
#include "gemm/gemm.h"
#include "judge/alteration.h"

namespace fp8check {
namespace {

using Accumulation = AttentionSchedule::Accumulation;

// Tilings are compared on this many columns of a row at a time, with P.V in plain f32. With few
// rows, further columns make up this many comparisons.
constexpr int64_t kScreenedColumns = 32, kLeastComparisons = 8;

// A row's distance from the output is in bits: an element that is u tolerances away counts about
// log2(1 + u). These are margins in that measure.
constexpr double kWorseTiling = 16, kGainCost = 8, kDecisive = 64;
// This many tilings outlast a row besides the best, and this many are at last replayed in full.
constexpr int64_t kRunnersUp = 8, kFinalists = 3;

// The likeliest first, since several can give a sample the same bits.
std::vector<Tiling> list_tilings(bool rare) {
  std::vector<int64_t> tiles{64, 128, 32, 16, 256, 0};
  std::vector<int64_t> counts{1, 2, 4, 8, 16, 32, 64, 128, 3, 5, 6, 7, 10, 12, 20, 24};
  if (rare) {
    tiles.insert(tiles.end(), {48, 80, 96, 112, 144, 160, 176, 192, 224, 512});
    counts.insert(counts.end(), {9, 11, 13, 14, 15, 18, 22, 28, 36, 40, 48, 56, 96, 256});
  }
  std::vector<Tiling> all;
  const auto add = [&](Tiling tiling) {
    const bool plain = tiling.split_multiple == 0 && !tiling.interleaved && tiling.splits > 0;
    for (const int64_t tile : tiles) {
      if (!plain && !std::has_single_bit<uint64_t>(tile)) continue;
      for (const bool descending : {false, true}) {
        std::tie(tiling.tile, tiling.descending) = std::tie(tile, descending);
        all.push_back(tiling);
      }
    }
  };
  for (const int64_t splits : counts) add({.splits = splits});
  for (const int64_t length : {0, 128, 256, 512, 1024})
    add({.splits = 0, .split_multiple = length});
  for (const int64_t splits : {2, 4, 8, 16, 32}) {
    add({.splits = splits, .splits_window = true});
    add({.splits = splits, .interleaved = true});
  }
  for (const int64_t splits : rare ? counts : std::vector<int64_t>{}) {
    for (const int64_t multiple : {1, 32}) add({.splits = splits, .split_multiple = multiple});
    add({.splits = splits, .interleaved = true});
  }
  return all;
}

const std::vector<Tiling>& tilings(bool rare) {
  static const std::array both{list_tilings(false), list_tilings(true)};
  return both[rare ? 1 : 0];
}

// A narrow unit and a wide one, the named one first. Wide units differ only as f32 arithmetic does.
std::vector<Unit> one_of_each_kind(const std::vector<Unit>& all, const std::string& name) {
  const auto named = std::ranges::find(all, name, &Unit::name);
  std::vector units{named == all.end() ? all.front() : *named};
  const auto other =
      std::ranges::find_if(all, [&](const Unit& x) { return is_narrow(x) != is_narrow(units[0]); });
  if (other != all.end()) units.push_back(*other);
  return units;
}

// Some columns of one row of the output.
class Target {
 public:
  Target(const Head& head, const Query& query, const Tensor& out, int64_t first, int64_t columns)
      : dtype_(out.dtype()), v_scale_(head.v_scale()), late_(head.contract().late_v_scale) {
    double squares = 0;
    for (int64_t d = 0; d < columns; ++d) {
      values_.push_back(
          values_of_code(dtype_, out.code(query.row * out.shape().back() + first + d)));
      squares += values_[d].value * values_[d].value;
    }
    rms_ = std::sqrt(squares / static_cast<double>(columns));
  }

  // `tolerance` is a share of the row's RMS. A gain, before the rounding or after it, costs little.
  [[nodiscard]] double bits_from(std::span<const float> row, double tolerance) const {
    double both = 0, squares = 0;
    for (size_t d = 0; d < values_.size(); ++d) {
      both += row[d] * values_[d].value;
      squares += double{row[d]} * row[d];
    }
    const double gain = both / squares;
    const auto bits = [&](const auto& change) {
      double sum = 0;
      for (size_t d = 0; d < values_.size(); ++d) {
        const double x = change(row[d]);
        const double beyond = std::max({values_[d].low - x, x - values_[d].high, 0.0});
        // The exponent and the fraction of a double are its logarithm, near enough.
        const double away = std::fmin(1 + beyond / (tolerance * rms_), 0x1p20);
        sum += static_cast<double>(std::bit_cast<int64_t>(away) - (1023LL << 52)) * 0x1p-52;
      }
      return sum;
    };
    double least =
        std::min(bits(std::identity()), kGainCost + bits([&](double x) { return x * gain; }));
    if (std::abs(gain - 1) > ulp_at(dtype_, 1) / 2) {
      least =
          std::min(least, kGainCost + bits([&](double x) { return round_to(dtype_, x) * gain; }));
    }
    if (late_ && values_.size() <= kScreenedColumns) {
      least = std::min(least,
                       bits([&](double x) { return round_to(dtype_, x / v_scale_) * v_scale_; }));
    }
    return least;
  }

 private:
  Dtype dtype_;
  double v_scale_, rms_;
  bool late_;
  std::vector<Interval> values_;
};

class ScheduleSearch {
 public:
  ScheduleSearch(const Head& head, std::span<const int64_t> rows, const Tensor& out,
                 const ScheduleSpace& space, const AttentionSchedule& like)
      : head_(head),
        out_(out),
        space_(space),
        like_(like),
        units_(one_of_each_kind(space.logit_units, like.logit_unit.name)) {
    std::vector<Query> queries;
    for (const int64_t row : rows) queries.push_back(head.query(row));
    for (const Unit& unit : units_) rows_.emplace_back(head, queries, unit);
  }

  std::optional<FoundSchedule> among(const std::vector<Tiling>& tilings, bool other_p_scales) {
    std::vector<Candidate> candidates;
    const double most = largest(head_.contract().weights);
    std::vector<std::pair<double, bool>> p_scales{{like_.p_scale, like_.p_scale_per_tile}};
    if (other_p_scales) p_scales = {{most, false}, {most, true}};
    for (const auto& [p_scale, per_tile] : p_scales) {
      for (const Tiling& tiling : tilings) {
        for (size_t unit = 0; unit < units_.size(); ++unit) {
          candidates.push_back({unit, &tiling, p_scale, per_tile});
        }
      }
    }
    const int64_t rows = rows_[0].size();
    const int64_t end =
        std::min(head_.attention().value_d(), ceil_div(kLeastComparisons, rows) * kScreenedColumns);
    for (int64_t first = 0; first < end && candidates.size() > 1; first += kScreenedColumns) {
      load_values(first);
      for (int64_t row = 0; row < rows && candidates.size() > 1; ++row) screen(row, candidates);
    }
    // A narrow unit's errors can put the right one of two similar tilings second.
    std::ranges::stable_sort(candidates, {}, &Candidate::bits);
    const auto repeats = std::ranges::unique(candidates, {}, &Candidate::bits);
    candidates.erase(repeats.begin(), repeats.end());
    for (const Candidate& best : candidates | std::views::take(kFinalists)) {
      if (best.bits > candidates.front().bits + kWorseTiling) break;
      auto [found, bits] = with_best_products(best);
      const bool legal = fault_of(found.schedule, head_.contract()).empty();
      if (!(legal || found.never_promotes) || !comes_near(rows_[best.unit], found.schedule))
        continue;
      found.shows_logit_unit =
          units_.size() > 1 && bits_of(rows_[1 - best.unit], found.schedule) > bits + kDecisive;
      return found;
    }
    return std::nullopt;
  }

 private:
  struct Candidate {
    size_t unit;
    const Tiling* tiling;
    double p_scale;
    bool per_tile;
    double bits = 0;

    void apply_to(AttentionSchedule& schedule) const {
      schedule.tiling = *tiling;
      schedule.p_scale = p_scale;
      schedule.p_scale_per_tile = per_tile;
    }
  };
  using Columns = std::array<float, kScreenedColumns>;

  void load_values(int64_t first_column) {
    if (std::exchange(first_column_, first_column) == first_column) return;
    columns_ = std::min(head_.attention().value_d() - first_column, kScreenedColumns);
    std::vector<uint8_t> spare(head_.attention().value_d());
    values_.resize(head_.keys());
    for (int64_t key = 0; key < head_.keys(); ++key) {
      const uint8_t* codes = head_.value_codes(key, spare.data()) + first_column;
      for (int64_t d = 0; d < columns_; ++d) {
        values_[key][d] = static_cast<float>(head_.value_table()[codes[d]]);
      }
    }
  }

  [[nodiscard]] Columns plain_product(const CastWeights& weights,
                                      const AttentionSchedule& schedule) const {
    const std::vector<float> casts = weights.cast(schedule);
    const auto scale = static_cast<float>(head_.v_scale() / weights.total());
    return fast::vectorised([&, values = &values_[weights.keys().begin]] {
      Columns sums{};
      for (size_t j = 0; j < casts.size(); ++j) {
        for (size_t d = 0; d < sums.size(); ++d) sums[d] += casts[j] * values[j][d];
      }
      for (float& sum : sums) sum *= scale;
      return sums;
    });
  }

  // Adds each candidate's distance from one row, and drops those that are then far from the best.
  void screen(int64_t row, std::vector<Candidate>& candidates) const {
    const Query& query = rows_[0].query(row);
    const Target target(head_, query, out_, first_column_, columns_);
    // Far under the error of a cast, but over that of a narrow unit.
    const double tolerance = 0x1p-9 * ulp_at(head_.contract().weights, 1);
    std::vector<CastWeights> weights;
    for (const fast::ReplayedRows& rows : rows_) weights.emplace_back(head_, query, rows.dots(row));
    AttentionSchedule schedule = like_;
    std::map<std::tuple<size_t, Tiling::Splits, int64_t, bool, bool>, double> known;
    for (Candidate& candidate : candidates) {
      const Tiling& tiling = *candidate.tiling;
      const Tiling::Splits splits = tiling.splits_of(head_.keys(), query.keys);
      const int64_t tile = tiling.tile < splits.length ? tiling.tile : 0;
      const bool has_order =
          tile > 0 || splits.count * splits.length < head_.keys() - splits.origin;
      const auto [entry, is_new] = known.try_emplace(
          {candidate.unit, splits, tile, tiling.descending && has_order, candidate.per_tile});
      if (is_new) {
        candidate.apply_to(schedule);
        entry->second =
            target.bits_from(plain_product(weights[candidate.unit], schedule), tolerance);
      }
      candidate.bits += entry->second;
    }
    // One cast that the screen rounds the other way can set the right tiling back for a row.
    std::set<double> totals;
    for (const Candidate& candidate : candidates) totals.insert(candidate.bits);
    const double runner_up =
        *std::next(totals.begin(), std::min(kRunnersUp, std::ssize(totals) - 1));
    const double most = std::max(*totals.begin() + kWorseTiling, runner_up);
    std::erase_if(candidates, [&](const Candidate& x) { return x.bits > most; });
  }

  [[nodiscard]] double bits_of(const fast::ReplayedRows& rows,
                               const AttentionSchedule& schedule) const {
    const fast::ReplayedRows::Outputs outputs = rows.replay(schedule);
    double bits = 0;
    for (int64_t i = 0; i < rows.size(); ++i) {
      bits += Target(head_, rows.query(i), out_, 0, std::ssize(outputs[i]))
                  .bits_from(outputs[i], 0x1p-17);
    }
    return bits;
  }

  // Tries the choices that do more than f32 arithmetic does, one after another. Gives the best,
  // with its distance from the output.
  [[nodiscard]] std::pair<FoundSchedule, double> with_best_products(
      const Candidate& candidate) const {
    const fast::ReplayedRows& rows = rows_[candidate.unit];
    const AttentionContract& contract = head_.contract();
    const auto run_of = [&](const AttentionSchedule& schedule) {
      return contract.promoted ? narrow_run(schedule, head_.keys(), rows.query(0).keys) : 0;
    };
    AttentionSchedule best = like_;
    candidate.apply_to(best);
    best.logit_unit = units_[candidate.unit];
    if (best.p_scale_per_tile) best.accumulation = Accumulation::promoted;
    double least = INFINITY;
    const auto attempt = [&](const auto& change) {
      AttentionSchedule tried = best;
      change(tried);
      if (least <= 1 || (tried == best && least < INFINITY) || !fault_of(tried, contract).empty())
        return;
      const double bits = bits_of(rows, tried);
      if (bits < least - 1) std::tie(best, least) = std::tie(tried, bits);
    };
    // Both products mostly use one kind of unit.
    std::vector<Unit> units = one_of_each_kind(space_.value_units, best.logit_unit.name);
    const Accumulation usual = best.accumulation;
    for (const Unit& unit : units) {
      for (const Accumulation sums : {usual, Accumulation::promoted, Accumulation::chained}) {
        if (sums != usual && !is_narrow(unit)) continue;
        attempt([&](AttentionSchedule& x) { x.value_unit = unit, x.accumulation = sums; });
      }
    }
    // Tiles that give the same casts still empty a narrow unit at other keys.
    for (const int64_t tile : {32, 64, 128}) {
      if (!is_narrow(units.front())) break;
      attempt([&](AttentionSchedule& x) {
        std::tie(x.value_unit, x.tiling.tile) = std::tie(units.front(), tile);
      });
    }
    attempt([](AttentionSchedule& x) { x.totals_casts = !x.totals_casts; });
    attempt([](AttentionSchedule& x) { x.v_scale = AttentionSchedule::VScale::after_round; });
    if (contract.any_p_scale && best.p_scale == contract.p_scale) {
      attempt([](AttentionSchedule& x) { x.p_scale = kLeastSafePScale; });
    }

    // A legal chain over 128 keys of a shorter row could give the same bits.
    AttentionSchedule unpromoted = best;
    unpromoted.value_unit = space_.value_units.front();
    unpromoted.accumulation = Accumulation::chained;
    AttentionSchedule promoted = unpromoted;
    promoted.accumulation = Accumulation::promoted;
    if (least > kDecisive && !best.p_scale_per_tile && space_.is_modelled(unpromoted) &&
        rows.size() * head_.attention().value_d() >= 512 && fault_of(promoted, contract).empty() &&
        run_of(unpromoted) > 2 * kPromotion && bits_of(rows, unpromoted) < least / kDecisive) {
      return {{.schedule = unpromoted, .never_promotes = true}, 0};
    }
    return {{best}, least};
  }

  // Whether half of the rows are the schedule's but for f32 arithmetic, a gain or a few elements.
  [[nodiscard]] bool comes_near(const fast::ReplayedRows& rows,
                                const AttentionSchedule& schedule) const {
    std::vector<CastWeights> weights;
    for (int64_t i = 0; i < rows.size(); ++i)
      weights.emplace_back(head_, rows.query(i), rows.dots(i));
    const auto intervals = with_any_f32(head_, schedule, weights, rows.replay(schedule));
    int64_t near = 0;
    for (int64_t i = 0; i < rows.size(); ++i) {
      const std::vector<uint32_t> got = codes_of_row(out_, rows.query(i).row);
      near += misfit_columns(out_.dtype(), got, intervals[i]).empty() ||
              alteration_of(out_.dtype(), got, intervals[i], 0);
    }
    return 2 * near >= rows.size();
  }

  const Head& head_;
  const Tensor& out_;
  const ScheduleSpace& space_;
  const AttentionSchedule& like_;
  std::vector<Unit> units_;
  std::vector<fast::ReplayedRows> rows_;  // with each of those
  int64_t first_column_ = -1, columns_ = 0;
  std::vector<Columns> values_;  // those of each key
};

}  // namespace

std::vector<uint32_t> codes_of_row(const Tensor& out, int64_t position) {
  std::vector<uint32_t> codes(out.shape().back());
  for (int64_t d = 0; d < std::ssize(codes); ++d)
    codes[d] = out.code(position * std::ssize(codes) + d);
  return codes;
}

bool shows_tiling(const Head& head, const Query& query, const Unit& logit_unit) {
  constexpr int64_t kSampledKeys = 16;
  std::vector<double> value(head.attention().value_d());
  int64_t zeros = 0;
  for (int64_t i = 0; i < kSampledKeys; ++i) {
    head.value(query.keys.begin + query.keys.size() * i / kSampledKeys, value.data());
    zeros += std::ranges::count(value, 0);
  }
  if (2 * zeros > kSampledKeys * std::ssize(value)) return false;
  // Weights that are powers of two apart have the same casts, whichever is the maximum.
  const CastWeights weights(head, query, fast::ReplayedRows(head, {query}, logit_unit).dots(0));
  return std::ranges::any_of(weights.exact(), [](float weight) {
    int exponent = 0;
    return weight > 0x1p-16F && std::abs(std::frexp(weight, &exponent) - 0.75F) < 0.24F;
  });
}

std::optional<FoundSchedule> find_schedule(const Head& head, std::span<const int64_t> rows,
                                           const Tensor& out, const ScheduleSpace& space,
                                           const AttentionSchedule& like, bool thorough) {
  ScheduleSearch search(head, rows, out, space, like);
  std::optional<FoundSchedule> found = search.among(tilings(false), false);
  if (!found && thorough && head.contract().any_p_scale) found = search.among(tilings(false), true);
  if (!found && thorough) found = search.among(tilings(true), false);
  return found;
}

}  // namespace fp8check
