#include "layer/layer.h"

#include <bit>
#include <cfloat>
#include <numbers>

namespace fp8check {
namespace {

// From the sum of squares to z * r, in roundoffs: 3 under the root, 4 for an approximate root, 4
// for an approximate division, 2 for products, 2 for a z that is wider than f32, and 1 to spare.
constexpr double kNormError = 16 * kRoundoff;

// Within 2^-42 of e^x, from IEEE operations alone, so that every machine gives the same bits.
double exponential(double x) {
  if (!(std::abs(x) < 700)) return x > 0 ? INFINITY : x < 0 ? 0 : x;
  const double whole = std::floor(x * std::numbers::log2e + 0.5);
  const double rest = x - whole * std::numbers::ln2;
  double series = 1;
  for (int n = 13; n > 0; --n) series = 1 + series * (rest / n);
  return std::ldexp(series, static_cast<int>(whole));
}

// Gates of 16 bits repeat, and each is met again under every form that is tried.
double remembered_exponential(double x) {
  thread_local std::vector<std::pair<double, double>> known(4096, {0, 1});
  auto& [argument, value] = known[(std::bit_cast<uint64_t>(x) * 0x9E3779B97F4A7C15) >> 52];
  if (argument != x) value = exponential(argument = x);
  return value;
}

Interval silu_at(const RowForm& form, double g) {
  const double e = remembered_exponential(-g);
  const Interval exact{g / (1 + e)};
  if (!std::isfinite(g)) return exact;
  // The exponential's error grows with its argument, and counts by its share of 1 + e.
  const double in_exp = (6 + 2.5 * std::min(std::abs(g), 700.0)) * (1 - 1 / (1 + e));
  Interval interval =
      exact.widened((8 + in_exp) * kRoundoff, form.tanh ? std::abs(g) * 0x1p-11 : 0);
  // A fast division gives zero for a divisor of 2^126, or e overflows.
  if (e > 0x1p125) interval.high = std::max(interval.high, 0.0);
  return interval;
}

// The SiLU falls until its least value, and then rises.
Interval silu(const RowForm& form, const Interval& gate) {
  constexpr double kTurn = -1.278464542761074;
  Interval interval = silu_at(form, gate.value);
  if (gate.low == gate.high || std::isnan(gate.low)) return interval;
  if (!std::isfinite(gate.high - gate.low)) return Interval::open(interval.value);
  for (const double g : {gate.low, gate.high, std::clamp(kTurn, gate.low, gate.high)}) {
    const Interval end = silu_at(form, g);
    interval = {interval.value, std::min(interval.low, end.low), std::max(interval.high, end.high)};
  }
  return interval;
}

}  // namespace

Interval RowForm::product(const Interval& f, const Interval& w) const {
  const Interval y =
      ((rounds == Rounds::each ? f.held().rounded(dtype) : f.held()) * w.held()).held();
  return y.rounded(rounds == Rounds::none ? Dtype::f32 : dtype);
}

std::vector<Interval> rmsnorm(const RowForm& form, std::span<const double> z,
                              std::span<const double> weight, double eps) {
  std::vector<Interval> row;
  row.reserve(z.size());
  for (const double x : z) row.push_back({x * x});
  Interval squares = sum_in_any_order(row);
  if (!std::isfinite(squares.value)) squares = {squares.value};
  if (squares.is_open()) squares.low = FLT_MAX / 2;  // the sum may overflow, and r is then zero
  const auto inverse_root = [&](double sum) {
    return 1 / std::sqrt(std::max(sum, 0.0) / static_cast<double>(z.size()) + eps);
  };
  const Interval r =
      Interval{inverse_root(squares.value), inverse_root(squares.high), inverse_root(squares.low)}
          .widened(kNormError);
  for (size_t k = 0; k < z.size(); ++k)
    row[k] = form.product(Interval{z[k]}.held() * r, {weight[k]});
  // Beside an Inf, a plain sum gives zeros, and a running mean gives NaN.
  if (std::isinf(squares.value)) {
    for (Interval& y : row) y = Interval::open(y.value);
  }
  return row;
}

Interval silu_mul(const RowForm& form, const Interval& gate, const Interval& up) {
  return form.product(silu(form, gate), up);
}

}  // namespace fp8check
