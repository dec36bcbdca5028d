#include "judge/alteration.h"

#include <algorithm>
#include <cmath>

#include "judge/comparison.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// Each element allows a range of gains. This is the gain nearest to one that the most allow.
double likeliest_gain(Dtype dtype, std::span<const uint32_t> got,
                      std::span<const Interval> replayed) {
  constexpr double kInside = 1 + 0x1p-40;     // the end of a range may be a tie
  std::vector<std::pair<double, int>> edges;  // -1 where a range opens, and 1 where it closes
  for (size_t d = 0; d < got.size(); ++d) {
    const Interval values = values_of_code(dtype, got[d]);
    const Interval& x = replayed[d];
    if (!(x.low * x.high > 0) || !std::isfinite(values.radius() + x.radius())) continue;
    const auto [least, most] = std::minmax(
        {values.low / x.low, values.low / x.high, values.high / x.low, values.high / x.high});
    edges.insert(edges.end(), {{least * kInside, -1}, {most / kInside, 1}});
  }
  std::ranges::sort(edges);
  std::pair<int, double> best{0, 0};
  double gain = 1;
  int open = 0;
  for (size_t i = 0; i + 1 < edges.size(); ++i) {
    open -= edges[i].second;
    const double nearest = std::clamp(1.0, edges[i].first, edges[i + 1].first);
    if (const std::pair rank(open, -std::abs(nearest - 1)); rank > best) {
      best = rank;
      gain = nearest;
    }
  }
  return gain;
}

}  // namespace

Interval values_of_code(Dtype dtype, uint32_t code) {
  const double value = decode(dtype, code);
  if (!std::isfinite(value)) return {value};
  const double outward = ulp_at(dtype, value) / 2;
  const double inward = ulp_at(dtype, std::nextafter(value, 0.0)) / 2;
  return {value, value - (value > 0 ? inward : outward), value + (value < 0 ? inward : outward)};
}

std::vector<int64_t> misfit_columns(Dtype dtype, std::span<const uint32_t> got,
                                    std::span<const Interval> replayed, double gain) {
  std::vector<int64_t> columns;
  for (int64_t d = 0; d < std::ssize(got); ++d) {
    const Interval& x = replayed[d];
    if (got[d] == nearest_code(dtype, x.value * gain)) continue;
    const auto [low, high] = std::minmax({x.low * gain, x.high * gain});
    if (!codes_of(dtype, {x.value * gain, low, high}).contains(dtype, got[d])) columns.push_back(d);
  }
  return columns;
}

std::optional<Alteration> alteration_of(Dtype dtype, std::span<const uint32_t> got,
                                        std::span<const Interval> replayed, double least_gain) {
  const size_t few = got.size() / kLeastAlteredColumns;
  std::vector<int64_t> columns = misfit_columns(dtype, got, replayed);
  if (columns.empty() || few == 0) return std::nullopt;
  if (columns.size() <= few) return Alteration{std::move(columns)};
  std::vector<Interval> values(replayed.begin(), replayed.end());
  for (const bool rounded : {false, true}) {
    for (Interval& x : values) x = rounded ? x.rounded(dtype) : x;
    const double gain = likeliest_gain(dtype, got, values);
    // Under an ULP, a gain on rounded values leaves most of them as they are.
    if (rounded) least_gain = std::max(least_gain, ulp_at(dtype, 1));
    if (std::abs(gain - 1) > least_gain && misfit_columns(dtype, got, values, gain).size() <= few) {
      return Alteration{{}, gain};
    }
  }
  return std::nullopt;
}

}  // namespace fp8check
