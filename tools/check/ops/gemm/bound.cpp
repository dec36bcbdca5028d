// The verdict by `bound`.
#include <fmt/format.h>

#include <atomic>
#include <cfloat>
#include <cmath>

#include "fast/gemm.h"
#include "judge/aggregate.h"
#include "judge/comparison.h"
#include "ops/gemm/judge.h"

namespace fp8check {
namespace {

// To identify a unit, this many elements must tell narrow from wide, and all but 3% must agree.
constexpr int64_t kLeastDiscriminating = 12;
constexpr double kMostDissent = 0.03;

// every_cut() is slow. Once a tile has failed this often, only its gross errors are counted.
constexpr int64_t kEnoughFailures = 16;

// The outputs of the sums from `low` to `high`. Most FP8 formats overflow to NaN, which is no end
// of a range.
AllowedCodes codes_between(const Gemm& gemm, int64_t column, double sum, const MinMax& sums) {
  AllowedCodes codes{output_code(gemm, column, sum), output_code(gemm, column, sums.low),
                     output_code(gemm, column, sums.high)};
  const Dtype out = gemm.contract.out;
  if (!is_fp8(out)) return codes;
  const double low = output_value(gemm, column, sums.low);
  const double high = output_value(gemm, column, sums.high);
  if (low == high) return codes;
  for (const auto& [end, value] : {std::pair(&codes.low, low), {&codes.high, high}}) {
    if (!std::isinf(value) || !std::isnan(decode(out, *end))) continue;
    *end = encode(out, value, Rounding::nearest_even, Overflow::saturate);
    codes.any_nan = true;
  }
  return codes;
}

// One element, with the two sums that it is compared with.
struct BoundedElement {
  const Gemm& gemm;
  int64_t row, column;
  uint64_t got;
  Estimate exact;
  double narrow_sum;

  [[nodiscard]] int64_t index() const { return row * gemm.n() + column; }
  [[nodiscard]] AllowedCodes allowed(const MinMax& sums) const {
    return codes_between(gemm, column, exact.sum, sums);
  }
  [[nodiscard]] AllowedCodes within(double limit) const {
    return allowed({exact.sum - limit, exact.sum + limit});
  }
  // False if the exact sum is NaN or Inf, or an intermediate can overflow.
  [[nodiscard]] bool has_limit() const { return std::isfinite(exact.sum + exact.narrow); }
  [[nodiscard]] bool is_in(const AllowedCodes& codes) const {
    return codes.contains(gemm.contract.out, got);
  }

  // Empty unless the two sums give different outputs, whatever f32 rounding does to them.
  [[nodiscard]] std::optional<AccumulatorClass> accumulator_class() const {
    if (!has_limit()) return std::nullopt;
    const auto outputs_near = [&](double sum) {
      return MinMax{output_value(gemm, column, sum - exact.slack),
                    output_value(gemm, column, sum + exact.slack)};
    };
    const MinMax narrow = outputs_near(narrow_sum);
    const MinMax wide = outputs_near(exact.sum);
    if (narrow.low <= wide.high && wide.low <= narrow.high) return std::nullopt;
    const double value = decode(gemm.contract.out, got);
    if (narrow.low <= value && value <= narrow.high) return AccumulatorClass::narrow;
    return wide.low <= value && value <= wide.high ? AccumulatorClass::wide
                                                   : AccumulatorClass::unknown;
  }
};

bool holds_exact_sum(const BoundedElement& element) {
  const Estimate& exact = element.exact;
  return element.has_limit() &&
         (element.got == output_code(element.gemm, element.column, exact.sum) ||
          element.is_in(element.within(exact.slack)));
}

// With the exact sums in place of the narrow ones.
std::vector<BoundedElement> estimated_elements(const GemmOutput& output, const fast::Tile& tile) {
  const std::vector<Estimate> estimates = fast::estimate(output.gemm, tile);
  std::vector<BoundedElement> elements;
  elements.reserve(tile.size());
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    for (int64_t column = tile.column; column < tile.column + tile.columns; ++column) {
      const Estimate& exact = estimates[elements.size()];
      elements.push_back({output.gemm, row, column, output.out.code(row * output.gemm.n() + column),
                          exact, exact.sum});
    }
  }
  return elements;
}

// For a unit that is known to be wide, a tile needs no narrow sums if it holds the exact ones.
std::vector<BoundedElement> elements_of(const GemmOutput& output, const Schedule& narrow,
                                        const fast::Tile& tile,
                                        AccumulatorClass known = AccumulatorClass::unknown) {
  std::vector<BoundedElement> elements = estimated_elements(output, tile);
  if (known == AccumulatorClass::wide && std::ranges::all_of(elements, holds_exact_sum))
    return elements;
  const std::vector<float> sums = fast::replay(output.gemm, narrow, tile);
  for (size_t i = 0; i < sums.size(); ++i) elements[i].narrow_sum = sums[i];
  return elements;
}

// Whether no legal unit loses a bit of this element's runs, so that its width does not matter.
bool has_exact_runs(const BoundedElement& element) {
  const Gemm& gemm = element.gemm;
  if (!gemm.contract.promoted) return false;
  if (std::abs(element.narrow_sum - element.exact.sum) > element.exact.slack) return false;
  Block before{0, 0, 0, 0, 0, kNoBit};
  for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
    const Block block = block_at(gemm, element.row, element.column, k);
    const double reach = block.reach() + before.reach();
    const int lowest_bit = std::min(block.lowest_bit, before.lowest_bit);
    if (reach > 0 && reach >= pow2(lowest_bit + kUnitBits)) return false;
    if (gemm.a.groups == 1) before = block;  // a run can then straddle two blocks
  }
  return true;
}

// With no unit identified. The tighter limits cost more, so they are found only if the element is
// in doubt, or no other has yet ruled out all-zero output.
AllowedCodes allowed_loosely(const BoundedElement& element, bool informative) {
  const Gemm& gemm = element.gemm;
  const Estimate& exact = element.exact;
  const AllowedCodes loose = element.within(exact.narrow);
  const bool in_doubt =
      element.got != loose.expected || (!informative && loose.contains(gemm.contract.out, 0));
  if (!in_doubt || !has_exact_runs(element)) return loose;
  if (is_exact(gemm, element.row, element.column)) return {loose.expected};
  return element.within(exact.wide);
}

// Whether the bias and the finite products alone can reach an infinity, which may cancel another
// into NaN.
bool can_overflow(const BoundedElement& element) {
  const Gemm& gemm = element.gemm;
  const bool has_bias = !gemm.bias.empty() && std::isfinite(gemm.bias[element.column]);
  double most = has_bias ? std::abs(gemm.bias[element.column]) : 0;
  for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
    const Block block = block_at(gemm, element.row, element.column, k);
    most += block.magnitude * std::max(1.0, std::abs(block.a_scale)) *
            std::max(1.0, std::abs(block.b_scale));
  }
  return most > largest(gemm.contract.partials) / 2;
}

// For an element that has no limit.
AllowedCodes allowed_beyond_range(const BoundedElement& element, bool infinite_scale) {
  const Gemm& gemm = element.gemm;
  const Dtype out = gemm.contract.out;
  AllowedCodes allowed = element.allowed({-INFINITY, INFINITY});
  allowed.any_nan = true;
  if (std::isfinite(element.exact.sum)) {
    // A saturating cast may let an infinity through.
    if (!gemm.contract.saturates() || !std::isinf(decode(out, element.got))) return allowed;
    return {static_cast<uint32_t>(element.got)};
  }
  // An infinite scale gives Inf or NaN, as the rounded run sums happen to fall.
  const double got = decode(out, element.got);
  const bool is_beyond =
      !std::isfinite(got) || (gemm.contract.saturates() && std::abs(got) == largest(out));
  const bool either = element.got != allowed.expected && is_beyond &&
                      (infinite_scale || (std::isnan(got) && can_overflow(element)));
  return {either ? static_cast<uint32_t>(element.got)
                 : demanded_code(gemm, element.column, element.exact.sum, element.got)};
}

// Whether another element of the same row or column, within the tile, shows this kind of unit.
bool neighbour_shows(const std::vector<BoundedElement>& elements, const fast::Tile& tile,
                     const BoundedElement& element, AccumulatorClass kind) {
  const int64_t i = element.row - tile.row;
  const int64_t j = element.column - tile.column;
  const auto shows = [&](const BoundedElement& other) {
    return &other != &element && other.accumulator_class() == kind;
  };
  bool shown = false;
  for (int64_t x = 0; x < tile.columns && !shown; ++x)
    shown = shows(elements[i * tile.columns + x]);
  for (int64_t y = 0; y < tile.rows && !shown; ++y) shown = shows(elements[y * tile.columns + j]);
  return shown;
}

AllowedCodes whole_limit(const BoundedElement& element, const Unit& unit, AccumulatorClass kind) {
  if (kind == AccumulatorClass::wide) return element.within(element.exact.wide);
  if (!is_tight(element.gemm, kind)) return element.within(element.exact.narrow);
  return element.allowed(every_cut(element.gemm, unit, element.row, element.column));
}

// With the unit identified. A kernel may use the other kind for part of its output, such as its
// last rows. So an element may always hold that kind's own sum, and gets that kind's whole limit
// if a neighbour shows it too.
AllowedCodes allowed_tightly(const BoundedElement& element, const Unit& unit,
                             AccumulatorClass accumulator_class,
                             const std::vector<BoundedElement>& elements, const fast::Tile& tile) {
  const AllowedCodes own = whole_limit(element, unit, accumulator_class);
  if (element.is_in(own)) return own;
  const AccumulatorClass other = accumulator_class == AccumulatorClass::wide
                                     ? AccumulatorClass::narrow
                                     : AccumulatorClass::wide;
  if (!neighbour_shows(elements, tile, element, other)) return own;
  const AllowedCodes others = whole_limit(element, unit, other);
  return element.is_in(others) ? others : own;
}

// The cheap part of that: the outputs near either sum. Empty if the element holds neither.
std::optional<AllowedCodes> allowed_near_a_sum(const BoundedElement& element) {
  for (const double sum : {element.narrow_sum, element.exact.sum}) {
    const AllowedCodes near =
        element.allowed({sum - element.exact.slack, sum + element.exact.slack});
    if (element.is_in(near)) return near;
  }
  return std::nullopt;
}

// A unit that floors its terms loses as much on each as one that cuts them toward zero, but always
// downward. So its error grows as K, where the other's grows as the root of K.
double flooring_allowance(const GemmOutput& output) {
  const Unit& unit = output.units.front();
  const bool may_floor = unit.evidence == Evidence::assumed || unit.probed;
  return may_floor ? std::max(1.0, std::sqrt(static_cast<double>(output.gemm.k())) / 2) : 1;
}

ErrorSample error_of(const BoundedElement& element, double downward_allowance) {
  const Gemm& gemm = element.gemm;
  const Dtype out = gemm.contract.out;
  const Estimate& exact = element.exact;
  double sum = decode(out, element.got);
  double rounding = ulp_at(out, sum) / 2;
  if (!gemm.bias.empty() && gemm.contract.bias_after_round) {
    sum -= gemm.bias[element.column];
    rounding = (rounding + ulp_at(out, sum)) * (gemm.contract.truncates() ? 2 : 1);
  } else if (gemm.contract.truncates()) {
    // It stands for the values up to the next code, and a zero for those on both sides.
    if (sum == 0) {
      rounding *= 2;
    } else {
      sum += std::copysign(rounding, sum);
    }
  }
  sum = gemm.unscaled(sum);
  const double explained = exact.wide + gemm.unscaled(rounding);
  const double error = std::max(std::abs(sum - exact.sum) - explained, 0.0) /
                       (sum < exact.sum ? downward_allowance : 1);
  const double noise = element.narrow_sum - exact.sum;
  return {element.index(), exact.sum / exact.narrow,
          std::copysign(error, sum - exact.sum) / exact.narrow,
          std::abs(noise) > exact.slack ? noise / exact.narrow : 0};
}

std::vector<Grouping> groupings_of(int64_t m, int64_t n) {
  constexpr int64_t kSide = 16;
  const int64_t across = ceil_div(n, kSide);
  return {
      {m, [=](int64_t i) { return i / n; }, [](int64_t g) { return fmt::format("row {}", g); }},
      {n, [=](int64_t i) { return i % n; }, [](int64_t g) { return fmt::format("column {}", g); }},
      {ceil_div(m, kSide) * across,
       [=](int64_t i) { return i / n / kSide * across + i % n / kSide; },
       [=](int64_t g) {
         return fmt::format("the 16x16 tile at [{},{}]", g / across * kSide, g % across * kSide);
       }}};
}

// Whether an element that may hold these codes counts in the statistics.
bool is_sampled(const GemmOutput& output, const BoundedElement& element,
                const AllowedCodes& allowed) {
  return element.is_in(allowed) && element.exact.narrow > 0 &&
         shows_its_sum(output.gemm.contract, output.out.value(element.index()));
}

// The elements whose error is within their worst-case limit, but far beyond any legal noise. That
// noise is known only after a first pass.
void reject_outliers(const GemmOutput& output, const Schedule& noisiest, double peak_limit,
                     Comparison& comparison) {
  const double downward = flooring_allowance(output);
  fast::for_each_tile(output.gemm.m(), output.gemm.n(), [&](const fast::Tile& tile) {
    Comparison part = comparison.part();
    for (const BoundedElement& element : elements_of(output, noisiest, tile)) {
      const Estimate& exact = element.exact;
      const double error = error_of(element, downward).error;
      const bool is_outlier = std::abs(error) > peak_limit && element.has_limit() &&
                              is_sampled(output, element, allowed_loosely(element, true));
      if (!is_outlier) continue;
      const double limit = exact.wide + peak_limit * (error < 0 ? downward : 1) * exact.narrow;
      part.reject(element.index(), element.within(limit));
    }
    comparison.merge(part);
  });
}

}  // namespace

AccumulatorClass identify(const GemmOutput& output, const Schedule& narrow) {
  if (output.gemm.contract.partials != Dtype::f32) return AccumulatorClass::unknown;
  std::atomic<int64_t> discriminating = 0;
  std::atomic<int64_t> like_narrow = 0;
  std::atomic<int64_t> like_wide = 0;
  const std::vector<fast::Tile> tiles = output.spread_tiles();
  fast::parallel_for(std::ssize(tiles), [&](int64_t t) {
    for (const BoundedElement& element : elements_of(output, narrow, tiles[t])) {
      const std::optional<AccumulatorClass> shown = element.accumulator_class();
      discriminating += shown ? 1 : 0;
      like_narrow += shown == AccumulatorClass::narrow ? 1 : 0;
      like_wide += shown == AccumulatorClass::wide ? 1 : 0;
    }
  });
  if (discriminating < kLeastDiscriminating) return AccumulatorClass::unknown;
  const auto dissent = static_cast<int64_t>(kMostDissent * static_cast<double>(discriminating));
  const int64_t needed = discriminating - std::max<int64_t>(dissent, 1);
  if (like_narrow >= needed) return AccumulatorClass::narrow;
  return like_wide >= needed ? AccumulatorClass::wide : AccumulatorClass::unknown;
}

bool holds_exact_sums(const GemmOutput& output) {
  std::atomic<bool> holds = true;
  fast::for_each_tile(output.gemm.m(), output.gemm.n(), [&](const fast::Tile& tile) {
    if (!holds) return;
    const auto is_near = [](const BoundedElement& one) {
      return !one.has_limit() || holds_exact_sum(one);
    };
    if (!std::ranges::all_of(estimated_elements(output, tile), is_near)) holds = false;
  });
  return holds;
}

bool is_tight(const Gemm& gemm, AccumulatorClass accumulator_class) {
  return accumulator_class == AccumulatorClass::wide ||
         (accumulator_class == AccumulatorClass::narrow && gemm.contract.promoted);
}

Verdict judge_by_bound(const GemmOutput& output, const Schedule& narrow,
                       AccumulatorClass accumulator_class) {
  const Gemm& gemm = output.gemm;
  const bool tight = is_tight(gemm, accumulator_class);
  const auto is_infinite = [](float scale) { return std::isinf(scale); };
  const bool infinite_scale = std::ranges::any_of(gemm.a.scales, is_infinite) ||
                              std::ranges::any_of(gemm.b.scales, is_infinite);
  Schedule schedule = tight ? narrow : default_schedule(gemm, narrow.unit);  // the noisiest
  schedule.bias = narrow.bias;
  Comparison comparison("out", output.out);
  Aggregate aggregate(groupings_of(gemm.m(), gemm.n()));
  std::atomic<int64_t> unlimited = 0;
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    Comparison part = comparison.part();
    std::vector<ErrorSample> errors;
    const std::vector<BoundedElement> elements =
        elements_of(output, schedule, tile, accumulator_class);
    const auto allowed_for = [&](const BoundedElement& element) {
      const Estimate& exact = element.exact;
      if (!element.has_limit()) {
        unlimited += std::isfinite(exact.sum) ? 1 : 0;
        return allowed_beyond_range(element, infinite_scale);
      }
      if (!tight) {
        const AllowedCodes allowed = allowed_loosely(element, part.informative());
        if (is_sampled(output, element, allowed)) {
          errors.push_back(error_of(element, flooring_allowance(output)));
        }
        return allowed;
      }
      // Once zeros are ruled out, the limits of an element that holds its exact sum tell nothing.
      const AllowedCodes only_exact{output_code(gemm, element.column, exact.sum)};
      if (part.informative() && element.got == only_exact.expected) return only_exact;
      if (const auto near = allowed_near_a_sum(element)) return *near;
      if (part.wrong() >= kEnoughFailures) return element.within(exact.narrow);
      return allowed_tightly(element, schedule.unit, accumulator_class, elements, tile);
    };
    for (const BoundedElement& element : elements) part.add(element.index(), allowed_for(element));
    // Whole limits are slow to find. The sum that cancels least has the tightest.
    if (!tight || (tile.row == 0 && tile.column == 0)) {
      const BoundedElement& tightest =
          *std::ranges::max_element(elements, {}, [](const BoundedElement& one) {
            return one.exact.narrow > 0 ? std::fmax(std::abs(one.exact.sum) / one.exact.narrow, 0)
                                        : 0;
          });
      if (tightest.has_limit()) {
        part.note_limit(whole_limit(tightest, schedule.unit, accumulator_class));
      }
    }
    comparison.merge(part);
    aggregate.add(errors);
  });

  if (aggregate.sees_zeros()) comparison.mark_informative();
  if (aggregate.outlier()) reject_outliers(output, schedule, aggregate.peak_limit(), comparison);
  Verdict verdict = comparison.verdict(Method::bound);
  for (const std::string& finding : aggregate.noisy_groups()) add_failure(verdict, finding);
  if (verdict.status == Status::fail && verdict.wrong == 0) {
    verdict.maps.front().wrong = aggregate.noisy_elements(output.out.size());
  }
  if (unlimited > 0) {
    verdict.notes.push_back(
        fmt::format("{} elements have no error bound, because a legal intermediate can overflow",
                    unlimited.load()));
  }
  return verdict;
}

Verdict judge_subnormals(const GemmOutput& output) {
  const Gemm& gemm = output.gemm;
  const auto allowed = [&](int64_t row, int64_t column) {
    BlockTotals totals;
    for (int64_t k = 0; k < gemm.k(); k += gemm.block()) totals.add(block_at(gemm, row, column, k));
    totals.underflow *= 0x1p-24;  // a flush loses up to 2^-126, and a gradual underflow 2^-150
    const Estimate near = Estimator(gemm).finish(totals, column);
    return codes_between(gemm, column, near.sum, {near.sum - near.narrow, near.sum + near.narrow});
  };
  Comparison comparison("out", output.out);
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    Comparison part = comparison.part();
    const std::vector<Estimate> estimates = fast::estimate(gemm, tile);
    for (int64_t i = 0; i < tile.size(); ++i) {
      const double size = std::abs(estimates[i].sum);
      if (size > 0 && size < FLT_MIN && std::isfinite(estimates[i].narrow)) {
        const AllowedCodes codes = allowed(GemmOutput::row(tile, i), GemmOutput::column(tile, i));
        part.add(output.index(tile, i), codes);
        part.note_limit(codes);
      } else {
        part.add_matches(1);
      }
    }
    comparison.merge(part);
  });
  return comparison.verdict(Method::bound);
}

}  // namespace fp8check
