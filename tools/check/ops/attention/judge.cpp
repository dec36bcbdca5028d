#include "ops/attention/judge.h"

#include <fmt/format.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "judge/aggregate.h"

namespace fp8check {
namespace {

// A head's gain may be this many standard deviations from one, beyond what its rows may share.
constexpr double kGainDeviations = 6;

// With fewer columns, rows have too few ways to differ, and so share their errors.
constexpr int64_t kLeastColumnsOfIndependentRows = 16;

// It takes at least this many elements to tell the precision of the weights.
constexpr int64_t kLeastDiscriminating = 4;

// Rows that are replayed on a narrow unit. The last of a head sees the most keys.
constexpr int64_t kSampledHeads = 4, kSampledRows = 2;

// What an element within its limit may still be blamed for, if a test of many elements fails.
enum class Blame : uint8_t { nothing, not_cast, noise };
constexpr double kNoisy = 4;  // standard deviations

// What one row, or all the rows of a query head, show beyond their own limits.
struct Signs {
  int64_t cast = 0, not_cast = 0, neither = 0;  // elements that tell how weights were rounded
  // Sums over rows, each weighted by 1 / the variance of its gain.
  double precision = 0, gain = 0, shared_gain = 0;
  int64_t rows = 0;  // in those sums

  void add(const Signs& other) {
    *this = {cast + other.cast,       not_cast + other.not_cast,
             neither + other.neither, precision + other.precision,
             gain + other.gain,       shared_gain + other.shared_gain,
             rows + other.rows};
  }
  // Keeps the mean gain, but takes it to be no surer than this many rows would make it.
  void count_at_most(int64_t samples) {
    if (rows <= samples) return;
    const double share = static_cast<double>(samples) / static_cast<double>(rows);
    for (double* sum : {&precision, &gain, &shared_gain}) *sum *= share;
  }
  [[nodiscard]] bool mostly(int64_t count) const {
    return count >= kLeastDiscriminating && 2 * count > cast + not_cast + neither;
  }
  [[nodiscard]] double gain_limit() const {
    return shared_gain / precision + kGainDeviations / std::sqrt(precision);
  }
};

// The codes that an element may have. `got` matters only where the exact value is not finite.
AllowedCodes allowed_codes(const AttentionEstimate& element, Dtype dtype, uint64_t got) {
  if (std::isnan(element.exact)) {
    return {std::isinf(decode(dtype, got)) ? static_cast<uint32_t>(got)
                                           : format_of(dtype).nan_code};
  }
  return {nearest_code(dtype, element.exact), nearest_code(dtype, element.low),
          nearest_code(dtype, element.high), element.may_be_nan || std::isinf(element.high)};
}

// By query head, by row and by column.
std::vector<Grouping> groupings_of(const Shape& shape) {
  const int64_t size = shape[3];
  const int64_t heads = shape[2];
  const int64_t rows = shape[1] * heads;  // of a sequence
  return {{shape[0] * heads, [=](int64_t i) { return i / size / rows * heads + i / size % heads; },
           [=](int64_t g) { return fmt::format("sequence {}, head {}", g / heads, g % heads); }},
          {shape[0] * rows, [=](int64_t i) { return i / size; },
           [=](int64_t g) {
             return fmt::format("out[{},{},{}]", g / rows, g % rows / heads, g % heads);
           }},
          {size, [=](int64_t i) { return i % size; },
           [](int64_t g) { return fmt::format("column {}", g); }}};
}

class Judge {
 public:
  Judge(const Attention& attention, const Tensor& out)
      : attention_(attention),
        out_(out),
        comparison_("out", out),
        by_head_(groupings_of(out.shape()).front()),
        rows_(out.size() / attention.value_d()) {}

  void add(std::span<const fast::EstimatedRows> groups) {
    Comparison part = comparison_.part();
    std::vector<ErrorSample> samples;
    for (const fast::EstimatedRows& alike : groups) add_rows(alike, part, samples);
    comparison_.merge(part);
    if (!samples.empty()) aggregate_->add(samples);
  }

  // Otherwise every unit gives the same logits.
  [[nodiscard]] bool can_tell_units() const { return can_tell_units_; }

  Verdict finish() {
    std::vector<Signs> heads(by_head_.count);
    Signs all;
    for (int64_t row = 0; row < std::ssize(signs_); ++row) {
      heads[by_head_.group_of(row * attention_.value_d())].add(signs_[row]);
    }
    for (Signs& head : heads) {
      if (attention_.d() < kLeastColumnsOfIndependentRows) head.count_at_most(attention_.d());
      all.add(head);
    }
    const bool sees_zeros = all.precision > 0 && all.gain_limit() < 0.5;
    if (sees_zeros || (aggregate_ && aggregate_->sees_zeros())) comparison_.mark_informative();
    for (const Signs& head : heads) {
      if (head.precision > 0)
        comparison_.note_gain_limit(head.gain_limit() + ulp_at(out_.dtype(), 1) / 2);
    }
    Verdict verdict = comparison_.verdict(Method::bound);
    report_weights(heads, all, verdict);
    if (verdict.wrong == 0 && aggregate_) report_statistics(heads, verdict);
    if (unlimited_ > 0) {
      verdict.notes.push_back(fmt::format(
          "{} elements have no error bound, because legal logits can be far apart or can overflow",
          unlimited_.load()));
    }
    return verdict;
  }

 private:
  // Most probes need none, and with short rows they take more memory than the output.
  void start_tallies() {
    std::call_once(has_tallies_, [&] {
      aggregate_ = std::make_unique<Aggregate>(groupings_of(out_.shape()));
      signs_.resize(rows_);
      blames_.resize(out_.size());
    });
  }

  // Rows with one estimate share their allowed codes, unless those depend on what a row holds.
  void add_rows(const fast::EstimatedRows& alike, Comparison& part,
                std::vector<ErrorSample>& samples) {
    constexpr size_t kMostSamples = 1 << 16;
    if (attention_.is_free(alike.rows.front())) return;  // they all see the same keys
    const std::vector<AttentionEstimate>& elements = alike.estimate.elements;
    if (alike.estimate.inexact_if_narrow) can_tell_units_ = true;
    std::vector<AllowedCodes> allowed;
    allowed.reserve(elements.size());
    for (const int64_t row : alike.rows) {
      int64_t index = row * attention_.value_d();
      for (size_t d = 0; d < elements.size(); ++d, ++index) {
        const AttentionEstimate& element = elements[d];
        if (d == allowed.size() || std::isnan(element.exact)) {
          if (d == allowed.size()) allowed.emplace_back();
          allowed[d] = allowed_codes(element, out_.dtype(), out_.code(index));
          part.note_limit(allowed[d]);
        }
        part.add(index, allowed[d]);
        if (std::isinf(element.high) && std::isfinite(element.exact)) ++unlimited_;
        if (element.cast != 0) note_cast(element, index);
      }
      if (alike.estimate.gain > 0) note_errors(row, alike.estimate, samples);
      if (samples.size() >= kMostSamples) aggregate_->add(std::exchange(samples, {}));
    }
  }

  // Shows the chosen elements in the map, unless it has some that are beyond their limits.
  void blame(Verdict& verdict, const std::function<bool(int64_t index)>& chosen) const {
    std::vector<bool>& cells = verdict.maps.front().wrong;
    for (int64_t i = 0; i < out_.size() && verdict.wrong == 0; ++i) {
      if (!chosen(i)) continue;
      cells.resize(out_.size());
      cells[i] = true;
    }
  }

  void note_cast(const AttentionEstimate& element, int64_t index) {
    const double near = std::abs(element.cast) / 2;
    if (near <= element.slack + ulp_at(out_.dtype(), element.exact) / 2) return;
    const double error = out_.value(index) - element.exact;
    start_tallies();
    Signs& signs = signs_[index / attention_.value_d()];
    if (std::abs(error) < near) blames_[index] = Blame::not_cast;
    ++(std::abs(error) < near                  ? signs.not_cast
       : std::abs(error - element.cast) < near ? signs.cast
                                               : signs.neither);
  }

  void note_errors(int64_t row, const RowEstimate& estimate, std::vector<ErrorSample>& samples) {
    start_tallies();
    double error_by_value = 0;
    double values = 0;
    double noises = 0;
    int64_t index = row * attention_.value_d() - 1;
    for (const AttentionEstimate& element : estimate.elements) {
      const double error = out_.value(++index) - element.exact;
      const double limit = element.high - element.low;
      if (!std::isfinite(error + limit) || element.noise == 0) continue;
      const double rounding = ulp_at(out_.dtype(), element.exact) / 2;
      error_by_value += error * element.exact;
      values += element.exact * element.exact;
      noises += element.noise * element.noise + rounding * rounding;
      const double explained = 2 * rounding + estimate.gain * std::abs(element.exact);
      const double rest = std::copysign(std::max(std::abs(error) - explained, 0.0), error);
      if (std::abs(rest) > kNoisy * element.noise) blames_[index] = Blame::noise;
      samples.push_back({index, element.exact / limit, rest / limit, element.noise / limit});
    }
    if (values == 0) return;
    // A row's errors all come from the same weights, so they do not average out.
    Signs& signs = signs_[row];
    signs.rows = 1;
    signs.precision = values / noises;
    signs.gain = error_by_value / noises;
    signs.shared_gain = (estimate.gain + ulp_at(out_.dtype(), 1) / 4) * signs.precision;
  }

  void report_weights(const std::vector<Signs>& heads, const Signs& all, Verdict& verdict) const {
    // The casts of another p_scale can look like none, but they are also beyond this one's limits.
    verdict.weights = "undetermined";
    if (attention_.contract.any_p_scale && verdict.wrong > 0) return;
    if (all.mostly(all.cast)) verdict.weights = "e4m3";
    if (all.mostly(all.not_cast)) verdict.weights = kWiderWeights;
    if (!is_fp8(attention_.contract.weights)) return;
    for (int64_t head = 0; head < std::ssize(heads); ++head) {
      if (!heads[head].mostly(heads[head].not_cast)) continue;
      verdict.weights = kWiderWeights;
      blame(verdict, [&](int64_t i) {
        const Signs& own = heads[by_head_.group_of(i)];
        return blames_[i] == Blame::not_cast && own.mostly(own.not_cast);
      });
      verdict.suggested_keys.push_back({{"p_dtype", "bf16"}});
      return add_fault(verdict, FaultKind::silent_fallback,
                       by_head_.label(head) +
                           ": the contract says p_dtype=e4m3, but the weights were not cast to it");
    }
  }

  void report_statistics(const std::vector<Signs>& heads, Verdict& verdict) const {
    for (int64_t head = 0; head < std::ssize(heads); ++head) {
      const Signs& signs = heads[head];
      if (signs.precision == 0 || std::abs(signs.gain / signs.precision) <= signs.gain_limit())
        continue;
      add_failure(
          verdict,
          fmt::format("{}: the output has a gain of {:+.2g}%, where at most {:.2g}% is legal",
                      by_head_.label(head), 100 * signs.gain / signs.precision,
                      100 * signs.gain_limit()));
      blame(verdict, [&](int64_t i) { return by_head_.group_of(i) == head; });
      break;
    }
    const std::vector<std::string> findings = aggregate_->noisy_groups();
    for (const std::string& finding : findings) add_failure(verdict, finding);
    if (!findings.empty()) blame(verdict, [&](int64_t i) { return blames_[i] == Blame::noise; });
    if (const auto outlier = aggregate_->outlier()) {
      blame(verdict, [&](int64_t i) { return i == outlier->index; });
      add_failure(verdict, fmt::format("out[{}] is within its worst-case error bound, but far "
                                       "beyond the rounding noise of a right kernel",
                                       fmt::join(index_in(out_.shape(), outlier->index), ",")));
    }
  }

  const Attention& attention_;
  const Tensor& out_;
  Comparison comparison_;
  Grouping by_head_;
  int64_t rows_;
  std::once_flag has_tallies_;
  std::unique_ptr<Aggregate> aggregate_;
  std::vector<Signs> signs_;   // of each row
  std::vector<Blame> blames_;  // of each element
  std::atomic<int64_t> unlimited_ = 0;
  std::atomic<bool> can_tell_units_ = false;
};

void leave_unit_open(const LogitUnits& units, Verdict& verdict) {
  verdict.unit = "undetermined";
  if (!units.all.empty()) verdict.evidence = name_of(units.all.front().evidence);
}

}  // namespace

void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict) {
  leave_unit_open(units, verdict);
  const auto narrow = std::ranges::find_if(units.all, is_narrow);
  if (narrow == units.all.end()) return;

  bool fits_wide = true, fits_narrow = true;  // by every element on which the two differ
  const int64_t heads = std::ssize(attention.k_scales);
  for (int64_t sample = 0; sample < std::min(heads, kSampledHeads); ++sample) {
    const Head head(attention, heads * sample / std::min(heads, kSampledHeads));
    const HeadFacts facts(head);
    for (int64_t row = std::max<int64_t>(head.rows() - kSampledRows, 0); row < head.rows(); ++row) {
      const Query query = head.query(row);
      const std::vector<double> exact = head.dots(query);
      if (!Logits(head, facts, query, exact).inexact_if_narrow) continue;
      const auto with = [&](const std::vector<double>& dots) {
        return estimate(head, facts, query, Logits(head, facts, query, dots, false), 0).elements;
      };
      const std::array rows{with(exact), with(head.dots(query, *narrow))};
      for (int64_t d = 0; d < attention.value_d(); ++d) {
        const uint64_t got = out.code(query.row * attention.value_d() + d);
        const std::array codes{allowed_codes(rows[0][d], out.dtype(), got),
                               allowed_codes(rows[1][d], out.dtype(), got)};
        if (codes[0].contains(out.dtype(), codes[1].expected) ||
            codes[1].contains(out.dtype(), codes[0].expected)) {
          continue;
        }
        fits_wide &= codes[0].contains(out.dtype(), got);
        fits_narrow &= codes[1].contains(out.dtype(), got);
      }
    }
  }
  if (fits_wide != fits_narrow) report_unit(units, fits_wide, verdict);
}

void report_unit(const LogitUnits& units, bool is_wide, Verdict& verdict) {
  const auto narrow = std::ranges::find_if(units.all, is_narrow);
  std::vector<Unit> wide = units.all;
  std::erase_if(wide, is_narrow);
  verdict.unit = !is_wide       ? narrow->name
                 : wide.empty() ? "wider than " + narrow->name
                                : fmt::to_string(fmt::join(names_in(wide), " or "));
  if (units.demanded && !units.demanded->probed && is_narrow(*units.demanded) == is_wide) {
    add_fault(verdict, FaultKind::silent_fallback,
              fallback_note(units.demanded->name, verdict.unit));
  }
}

Verdict judge_attention(const Attention& attention, const Tensor& out, const LogitUnits& units,
                        const RowSet& rows) {
  if (out.size() == 0) return Comparison("out", out).verdict(Method::bound);
  Judge judge(attention, out);
  fast::estimate(
      attention, [&](std::span<const fast::EstimatedRows> some) { judge.add(some); }, rows);
  Verdict verdict = judge.finish();
  leave_unit_open(units, verdict);
  if (judge.can_tell_units()) identify_unit(attention, out, units, verdict);
  return verdict;
}

}  // namespace fp8check
