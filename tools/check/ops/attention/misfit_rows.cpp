#include "ops/attention/misfit_rows.h"

#include <set>

#include "attention/unseen_change.h"

namespace fp8check {
namespace {

// A head's search for further schedules ends after this many, or this many that explain no row.
constexpr int kMostSearches = 8, kMostFruitless = 2;
constexpr int64_t kRowsOfASearch = 8;

// Once this many of a head's rows are known to be altered, the others that look so are not studied.
constexpr size_t kEnoughAltered = 8;

// A row of the output, beside what a schedule allows it.
class RowFit {
 public:
  RowFit(Dtype dtype, std::vector<uint32_t> got, std::span<const Interval> replayed)
      : dtype_(dtype), got_(std::move(got)), replayed_(replayed) {
    double squares = 0;
    for (const Interval& x : replayed) squares += x.value * x.value;
    // An f32 output shows the roundings of sums that are larger than itself.
    const double noise = 0x1p-19 * std::sqrt(squares / static_cast<double>(replayed.size()));
    for (const Interval& x : replayed) steps_.push_back(ulp_at(dtype, x.value) + noise);
    std::vector<double> sorted = steps_;
    std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
    usual_step_ = sorted[sorted.size() / 2];
    for (double& step : steps_) step = std::max(step, usual_step_ / 8);
  }

  // Its elements but for these, once a gain is taken out.
  [[nodiscard]] UnchangedElements apart_from(const Alteration& alteration) const {
    UnchangedElements rest{steps_};
    for (const int64_t d : alteration.columns) rest.steps[d] = 0;
    const auto moved = [&](const auto& value_at) {
      double both = 0, squares = 0, sum = 0;
      for (size_t d = 0; d < got_.size() && alteration.columns.empty(); ++d) {
        both += decode(dtype_, got_[d]) * value_at(d) / (steps_[d] * steps_[d]);
        squares += value_at(d) * value_at(d) / (steps_[d] * steps_[d]);
      }
      for (size_t d = 0; d < got_.size(); ++d) {
        const double expected = round_to(dtype_, value_at(d) * (squares > 0 ? both / squares : 1));
        if (rest.steps[d] > 0) sum += std::abs(decode(dtype_, got_[d]) - expected) / steps_[d];
      }
      return sum;
    };
    rest.moved = std::min(moved([&](size_t d) { return replayed_[d].value; }),
                          moved([&](size_t d) { return round_to(dtype_, replayed_[d].value); }));
    return rest;
  }

  // What it shows, without the elements that a further rounding could have moved as far.
  // To count, an element must be over 1.25 ULPs off, or 2 with a late v_scale, and over one ULP of
  // the row's median element.
  [[nodiscard]] std::optional<Alteration> alteration(double least_gain, bool rounds_twice) const {
    std::optional<Alteration> found = alteration_of(dtype_, got_, replayed_, least_gain);
    if (!found || found->columns.empty()) return found;
    std::erase_if(found->columns, [&](int64_t d) {
      return distance(d) <= std::max((rounds_twice ? 2 : 1.25) * steps_[d], usual_step_);
    });
    return found->columns.empty() ? std::nullopt : found;
  }

  // `is_exact` says that the schedule gives most other rows bit for bit.
  [[nodiscard]] bool is_beyond_legal(const Alteration& alteration, const Head& head,
                                     const AttentionSchedule& schedule, const CastWeights& weights,
                                     bool is_exact) const {
    UnchangedElements rest = apart_from(alteration);
    rest.shows_p_scale = is_exact;
    if (4 * rest.moved > static_cast<double>(got_.size())) return false;
    if (alteration.columns.empty()) {
      // The other kind of denominator is a gain too.
      const double ratio = weights.cast_share(schedule);
      const double other = schedule.totals_casts ? ratio : 1 / ratio;
      const double limit =
          unseen_gain(head, schedule, weights, replayed_, rest, alteration.gain > 1);
      if (std::abs(alteration.gain - 1) <= limit) return false;
      return is_exact ? 4 * misfit_columns(dtype_, got_, replayed_, other).size() > got_.size()
                      : std::abs(alteration.gain - other) > limit;
    }
    return std::ranges::any_of(alteration.columns, [&](int64_t d) {
      return distance(d) > unseen_change(head, schedule, weights, replayed_, rest, d);
    });
  }

 private:
  [[nodiscard]] double distance(int64_t d) const {
    const Interval values = values_of_code(dtype_, got_[d]);
    const double x = replayed_[d].value;
    return std::max({values.low - x, x - values.high, 0.0});
  }

  Dtype dtype_;
  std::vector<uint32_t> got_;
  std::span<const Interval> replayed_;
  std::vector<double> steps_;
  double usual_step_;
};

class MisfitStudy {
 public:
  MisfitStudy(const Head& head, std::vector<int64_t> rows, const Tensor& out, bool is_exact,
              Comparison& comparison)
      : head_(head),
        out_(out),
        is_exact_(is_exact),
        comparison_(comparison),
        pending_(std::move(rows)) {}

  // Returns whether it explains any row that nothing did before.
  bool apply(const AttentionSchedule& schedule, bool is_own) {
    const size_t unexplained = pending_.size() - altered_.size();
    const size_t before = pending_.size();
    const int64_t most = fast::ReplayedRows::most_rows(head_);
    const std::vector<int64_t> rows = std::exchange(pending_, {});
    for (int64_t first = 0; first < std::ssize(rows); first += most) {
      apply_to(std::span(rows).subspan(first, std::min(most, std::ssize(rows) - first)), schedule);
    }
    if (is_own) result_.by_other_schedules += static_cast<int64_t>(before - pending_.size());
    return pending_.size() < before || pending_.size() - altered_.size() < unexplained;
  }

  // The last few that no search has had. Neighbours mostly share their splits.
  std::vector<int64_t> rows_to_search() {
    const int64_t most = std::min(kRowsOfASearch, fast::ReplayedRows::most_rows(head_));
    std::vector<int64_t> rows;
    for (auto row = pending_.rbegin(); row != pending_.rend() && std::ssize(rows) < most; ++row) {
      if (head_.query(*row).keys.size() == 0 || searched_.contains(*row)) continue;
      if (!rows.empty() && *row < rows.front() - 2 * kRowsOfASearch * head_.attention().group())
        break;
      rows.push_back(*row);
    }
    // If they fit no one schedule, the next search takes the first of them alone.
    if (rows.size() > 1 && last_group_ == rows) rows.resize(1);
    if (rows.size() == 1) searched_.insert(rows.front());
    return last_group_ = rows;
  }

  MisfitRows finish() {
    for (const int64_t row : pending_) result_.unfit.push_back(head_.query(row).row);
    for (auto& entry : altered_) result_.altered.push_back(std::move(entry.second));
    return std::move(result_);
  }

 private:
  void apply_to(std::span<const int64_t> numbers, const AttentionSchedule& schedule) {
    std::vector<Query> queries;
    std::vector<int64_t> seeing;
    for (const int64_t row : numbers) {
      Query query = head_.query(row);
      (query.keys.size() > 0 ? seeing : pending_).push_back(row);
      if (query.keys.size() > 0) queries.push_back(std::move(query));
    }
    const fast::ReplayedRows rows(head_, std::move(queries), schedule.logit_unit);
    std::vector<CastWeights> weights;
    for (int64_t i = 0; i < rows.size(); ++i)
      weights.emplace_back(head_, rows.query(i), rows.dots(i));
    const auto intervals = with_any_f32(head_, schedule, weights, rows.replay(schedule));
    for (int64_t i = 0; i < rows.size(); ++i) {
      if (settle(seeing[i], rows.query(i).row, schedule, weights[i], intervals[i])) {
        altered_.erase(seeing[i]);
      } else {
        pending_.push_back(seeing[i]);
      }
    }
  }

  // Returns whether the row fits, and notes it if it is altered.
  bool settle(int64_t row, int64_t position, const AttentionSchedule& schedule,
              const CastWeights& weights, std::span<const Interval> replayed) {
    const Dtype dtype = out_.dtype();
    const std::vector<uint32_t> got = codes_of_row(out_, position);
    std::vector<AllowedCodes> allowed;
    bool fits = true, exact = true;
    for (size_t d = 0; d < got.size(); ++d) {
      // Only the bound knows which NaN and Inf are legal.
      if (!std::isfinite(decode(dtype, got[d]) + replayed[d].radius())) return false;
      allowed.push_back(codes_of(dtype, replayed[d]));
      fits = fits && allowed[d].contains(dtype, got[d]);
      exact = exact && allowed[d].expected == got[d];
    }
    if (fits) {
      for (int64_t d = 0; d < std::ssize(got); ++d) {
        comparison_.add(position * std::ssize(got) + d, allowed[d]);
      }
      result_.inexact += exact ? 0 : 1;
      return true;
    }
    if (altered_.contains(row)) return false;
    const RowFit fit(dtype, got, replayed);
    const auto alteration = fit.alteration(
        least_unseen_gain(head_.contract(), weights.keys().size()), head_.contract().late_v_scale);
    if (alteration && (altered_.size() >= kEnoughAltered ||
                       fit.is_beyond_legal(*alteration, head_, schedule, weights, is_exact_))) {
      altered_[row] = {position, *alteration, std::move(allowed)};
    }
    return false;
  }

  const Head& head_;
  const Tensor& out_;
  bool is_exact_;
  Comparison& comparison_;
  std::vector<int64_t> pending_, last_group_;
  std::set<int64_t> searched_;
  std::map<int64_t, AlteredRow> altered_;  // of the pending rows
  MisfitRows result_;
};

}  // namespace

MisfitRows study_misfit_rows(const Head& head, std::vector<int64_t> rows, const Tensor& out,
                             const ScheduleSpace& space, const AttentionSchedule& schedule,
                             bool is_exact, Comparison& comparison) {
  MisfitStudy study(head, std::move(rows), out, is_exact, comparison);
  study.apply(schedule, false);
  bool shows_other_unit = false;
  for (int searches = 0, fruitless = 0; searches < kMostSearches && fruitless < kMostFruitless;
       ++searches) {
    const std::vector<int64_t> sample = study.rows_to_search();
    if (sample.empty()) break;
    const auto own = find_schedule(head, sample, out, space, schedule, false);
    if (!own || own->never_promotes || own->schedule == schedule ||
        !study.apply(own->schedule, true)) {
      ++fruitless;
    } else if (is_narrow(own->schedule.logit_unit) != is_narrow(schedule.logit_unit)) {
      shows_other_unit = shows_other_unit || own->shows_logit_unit;
    }
  }
  MisfitRows result = study.finish();
  result.shows_other_unit = shows_other_unit;
  return result;
}

double passing_gain_of(const Head& head, Query query, Dtype dtype,
                       const AttentionSchedule& schedule) {
  // A longer row hides no more, unless a narrow unit may keep all of its sums.
  constexpr int64_t kMostKeys = 512;
  const AttentionContract& contract = head.contract();
  const int64_t keys = query.keys.size();
  query.keys.end = query.keys.begin + std::min(keys, kMostKeys);
  const double of_the_rest =
      least_unseen_gain(contract, keys, 1) - least_unseen_gain(contract, query.keys.size(), 1);
  const fast::ReplayedRows row(head, {query}, schedule.logit_unit);
  const std::array weights{CastWeights(head, query, row.dots(0))};
  const std::vector<Interval> replayed =
      with_any_f32(head, schedule, weights, row.replay(schedule))[0];
  const UnchangedElements all = RowFit(dtype, {}, replayed).apart_from({});
  return std::max(unseen_gain(head, schedule, weights[0], replayed, all, true) + of_the_rest,
                  ulp_at(dtype, 1));
}

}  // namespace fp8check
