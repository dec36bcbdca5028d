#include "ops/gemm/bound.h"

#include <fmt/format.h>

#include <atomic>
#include <cmath>

#include "fast/gemm.h"
#include "judge/aggregate.h"
#include "judge/tally.h"
#include "ops/gemm/family.h"

namespace fp8check {
namespace {

// A unit is identified by at least this many telling elements, of which all but 3% agree with it.
constexpr int64_t kLeastTelling = 12;
constexpr double kMostDissent = 0.03;

// every_cut() is slow. Once a tile has failed this often, only its gross errors are counted.
constexpr int64_t kEnoughFailures = 16;

Interval around(double sum, double limit) { return {sum - limit, sum + limit}; }

Interval hull(const Interval& x, const Interval& y) {
  return {std::min(x.low, y.low), std::max(x.high, y.high)};
}

// One element, with the two sums that it is compared with.
struct Element {
  const Gemm& gemm;
  int64_t row, column;
  uint64_t got;
  const Estimate& exact;
  double narrow_sum;

  [[nodiscard]] Allowed allowed(const Interval& sums) const {
    return {output_code(gemm, column, exact.sum), output_code(gemm, column, sums.low),
            output_code(gemm, column, sums.high)};
  }
  [[nodiscard]] bool is_in(const Allowed& codes) const {
    return codes.contains(gemm.contract.out, got);
  }
  // The outputs that f32 rounding can make of `sum`, as values.
  [[nodiscard]] Interval outputs_near(double sum) const {
    const Allowed codes = allowed(around(sum, exact.slack));
    return {decode(gemm.contract.out, codes.low), decode(gemm.contract.out, codes.high)};
  }
};

template <class Visit>
void for_each_element(const GemmOutput& output, const Schedule& narrow, const fast::Tile& tile,
                      const Visit& visit) {
  const std::vector<Estimate> exact = fast::estimate(output.gemm, tile);
  const std::vector<float> sums = fast::replay(output.gemm, narrow, tile);
  for (int64_t i = 0; i < tile.size(); ++i) {
    const int64_t index = output.index(tile, i);
    visit(index, Element{output.gemm, GemmOutput::row(tile, i), GemmOutput::column(tile, i),
                         output.out.code(index), exact[i], sums[i]});
  }
}

// Whether no legal unit loses a bit of this element's runs, so that its width does not matter.
bool has_exact_runs(const Element& element) {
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

// Whether the finite products alone can reach an infinity, which may cancel another into NaN.
bool can_overflow(const Element& element) {
  const Gemm& gemm = element.gemm;
  double most = 0;
  for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
    const Block block = block_at(gemm, element.row, element.column, k);
    most += block.magnitude * std::max(1.0, std::abs(block.a_scale)) *
            std::max(1.0, std::abs(block.b_scale));
  }
  return most > largest(gemm.contract.partials) / 2;
}

// Where the exact sum is NaN or Inf, or an intermediate can overflow.
Allowed allowed_beyond_range(const Element& element, bool infinite_scale) {
  const Dtype out = element.gemm.contract.out;
  Allowed allowed = element.allowed({-INFINITY, INFINITY});
  allowed.any_nan = true;
  if (std::isfinite(element.exact.sum)) return allowed;
  // An infinite scale gives Inf or NaN, as the rounded run sums happen to fall.
  const double got = decode(out, element.got);
  const bool either = element.got != allowed.expected && !std::isfinite(got) &&
                      (infinite_scale || (std::isnan(got) && can_overflow(element)));
  return {either ? static_cast<uint32_t>(element.got) : allowed.expected};
}

// With the unit identified. A kernel may use a wide unit for some tiles and the narrow one for
// others, so both are allowed.
Allowed allowed_tightly(const Element& element, const Unit& unit, bool failed_enough) {
  const Estimate& exact = element.exact;
  const Interval sums =
      hull(around(exact.sum, exact.wide), around(element.narrow_sum, exact.slack));
  const Allowed usual = element.allowed(sums);
  if (element.is_in(usual) || !element.gemm.contract.promoted) return usual;
  if (failed_enough) return element.allowed(around(exact.sum, exact.narrow));
  return element.allowed(hull(sums, every_cut(element.gemm, unit, element.row, element.column)));
}

ErrorSample error_of(const Element& element, int64_t index) {
  const Gemm& gemm = element.gemm;
  const Dtype out = gemm.contract.out;
  const Estimate& exact = element.exact;
  double sum = decode(out, element.got);
  double explained = exact.wide + ulp_at(out, sum) / 2;
  if (!gemm.bias.empty() && gemm.contract.bias_after_round) {
    sum -= gemm.bias[element.column];
    explained += ulp_at(out, sum);
  }
  const double error = std::max(std::abs(sum - exact.sum) - explained, 0.0);
  const double noise = element.narrow_sum - exact.sum;
  return {index, exact.sum / exact.narrow, std::copysign(error, sum - exact.sum) / exact.narrow,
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

// An element whose error is within its worst-case limit, but far beyond any legal noise.
void reject_outlier(const GemmOutput& output, const Aggregate& aggregate, Tally& tally) {
  const auto outlier = aggregate.outlier();
  if (!outlier) return;
  const int64_t row = outlier->index / output.gemm.n();
  const int64_t column = outlier->index % output.gemm.n();
  const Estimate exact = estimate(output.gemm, row, column);
  const double limit = exact.wide + aggregate.peak_limit() * exact.narrow;
  const Element element{output.gemm, row, column, 0, exact, 0};
  tally.reject(outlier->index, element.allowed(around(exact.sum, limit)));
}

bool has_infinity(const std::vector<float>& values) {
  return std::any_of(values.begin(), values.end(), [](float x) { return std::isinf(x); });
}

}  // namespace

Likeness identify(const GemmOutput& output, const Schedule& narrow) {
  if (output.gemm.contract.partials != Dtype::f32) return Likeness::unknown;
  std::atomic<int64_t> telling = 0;
  std::atomic<int64_t> like_narrow = 0;
  std::atomic<int64_t> like_wide = 0;
  const std::vector<fast::Tile> tiles = output.spread_tiles();
  fast::parallel_for(std::ssize(tiles), [&](int64_t t) {
    for_each_element(output, narrow, tiles[t], [&](int64_t index, const Element& element) {
      if (!std::isfinite(element.exact.sum + element.exact.narrow)) return;
      const Interval if_narrow = element.outputs_near(element.narrow_sum);
      const Interval if_wide = element.outputs_near(element.exact.sum);
      if (if_narrow.low <= if_wide.high && if_wide.low <= if_narrow.high) return;
      const double got = output.out.value(index);
      ++telling;
      if (if_narrow.low <= got && got <= if_narrow.high) ++like_narrow;
      if (if_wide.low <= got && got <= if_wide.high) ++like_wide;
    });
  });
  if (telling < kLeastTelling) return Likeness::unknown;
  const auto dissent = static_cast<int64_t>(kMostDissent * static_cast<double>(telling));
  const int64_t needed = telling - std::max<int64_t>(dissent, 1);
  if (like_narrow >= needed) return Likeness::narrow;
  return like_wide >= needed ? Likeness::wide : Likeness::unknown;
}

bool is_tight(const Gemm& gemm, Likeness likeness) {
  return likeness == Likeness::wide || (likeness == Likeness::narrow && gemm.contract.promoted);
}

Verdict judge_by_bound(const GemmOutput& output, const Schedule& narrow, Likeness likeness) {
  const Gemm& gemm = output.gemm;
  const bool tight = is_tight(gemm, likeness);
  const bool infinite_scale = has_infinity(gemm.a.scales) || has_infinity(gemm.b.scales);
  Schedule schedule = tight ? narrow : default_schedule(gemm, narrow.unit);  // the noisiest
  schedule.bias = narrow.bias;
  Tally tally("out", output.out);
  Aggregate aggregate(groupings_of(gemm.m(), gemm.n()));
  std::atomic<int64_t> unlimited = 0;
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    Tally part = tally.part();
    std::vector<ErrorSample> errors;
    for_each_element(output, schedule, tile, [&](int64_t index, const Element& element) {
      const Estimate& exact = element.exact;
      if (!std::isfinite(exact.sum + exact.narrow)) {
        unlimited += std::isfinite(exact.sum) ? 1 : 0;
        return part.add(index, allowed_beyond_range(element, infinite_scale));
      }
      if (tight) {
        const bool failed_enough = part.wrong() >= kEnoughFailures;
        return part.add(index, allowed_tightly(element, schedule.unit, failed_enough));
      }
      Allowed allowed = element.allowed(around(exact.sum, exact.narrow));
      // The tighter limits cost more, and matter only if the output or zero is in doubt.
      const bool in_doubt = element.got != allowed.expected ||
                            (!part.informative() && allowed.contains(gemm.contract.out, 0));
      if (in_doubt && has_exact_runs(element)) {
        allowed = is_exact(gemm, element.row, element.column)
                      ? Allowed{allowed.expected}
                      : element.allowed(around(exact.sum, exact.wide));
      }
      part.add(index, allowed);
      if (element.is_in(allowed) && exact.narrow > 0 && std::isfinite(output.out.value(index))) {
        errors.push_back(error_of(element, index));
      }
    });
    tally.merge(part);
    aggregate.add(errors);
  });

  if (aggregate.sees_zeros()) tally.mark_informative();
  reject_outlier(output, aggregate, tally);
  Verdict verdict = tally.verdict(Method::bound);
  for (const std::string& finding : aggregate.noisy_groups()) add_fault(verdict, "", finding);
  if (unlimited > 0) {
    verdict.notes.push_back(fmt::format(
        "{} elements have no limit, because a legal intermediate can overflow", unlimited.load()));
  }
  return verdict;
}

}  // namespace fp8check
