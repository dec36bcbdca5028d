#include "layer/interval.h"

#include <cfloat>

#include "gemm/bound.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

float narrow(double x) { return static_cast<float>(x); }

}  // namespace

Interval Interval::rounded(Dtype dtype) const {
  if (low == high) return {round_to(dtype, value)};
  return {round_to(dtype, value), round_to(dtype, low), round_to(dtype, high)};
}

Interval Interval::held() const {
  Interval wider{value, std::min<double>(low, narrow(low)), std::max<double>(high, narrow(high))};
  if (low > 0 && low < FLT_MIN) wider.low = 0;
  if (high < 0 && high > -FLT_MIN) wider.high = 0;
  return wider;
}

Interval Interval::widened(double relative, double absolute) const {
  const auto error = [&](double x) {
    return std::isinf(x) ? 0 : std::abs(x) * relative + absolute;
  };
  return {value, low - error(low), high + error(high)};
}

Interval operator*(const Interval& x, const Interval& y) {
  Interval product{x.value * y.value};
  if (x.is_open() || y.is_open()) return Interval::open(product.value);
  for (const double corner : {x.low * y.low, x.low * y.high, x.high * y.low, x.high * y.high}) {
    if (std::isnan(corner) != std::isnan(product.value)) return Interval::open(product.value);
    product.low = std::min(product.low, corner);
    product.high = std::max(product.high, corner);
  }
  return product;
}

Interval sum_in_any_order(std::span<const Interval> terms) {
  Interval sum{0};
  double magnitude = 0;
  double count = 0;
  int lowest_bit = kNoBit;
  bool points = true;
  for (const Interval& term : terms) {
    sum = {sum.value + term.value, sum.low + term.low, sum.high + term.high};
    if (term.low == 0 && term.high == 0) continue;
    magnitude += std::max(-term.low, term.high);
    lowest_bit = std::min(lowest_bit, lowest_bit_of(term.value));
    points = points && term.low == term.high;
    ++count;
  }
  if (!std::isfinite(magnitude)) return Interval::open(sum.value);
  if (count == 0) return sum;
  // Every partial sum is then a multiple of 2^lowest_bit with at most 24 bits.
  if (points && lowest_bit >= -126 && magnitude < pow2(std::min(lowest_bit + 24, 128))) return sum;
  // Each term may be rounded, and each addition loses at most half an ULP of the largest sum.
  const double most = magnitude * (1 + (count + 1) * kRoundoff * 2);
  if (most > FLT_MAX) return Interval::open(sum.value);
  return sum.widened(0, (count + 2) * (ulp_at(Dtype::f32, most) / 2 + 2 * FLT_MIN));
}

AmaxInterval::AmaxInterval(std::span<const Interval> values) {
  for (const Interval& x : values) {
    open = open || x.is_open();
    value.add(narrow(x.value));
    low.add(narrow(x.low <= 0 && x.high >= 0 ? 0 : std::min(std::abs(x.low), std::abs(x.high))));
    high.add(narrow(std::max(std::abs(x.low), std::abs(x.high))));
  }
}

std::vector<Scaling> scalings_within(const Quantizer& quantizer, const AmaxInterval& amax,
                                     Dtype grid, float near) {
  std::vector<Scaling> scalings = quantizer.legal_scalings(amax.value);
  if (amax.low.value == amax.high.value) return scalings;
  const auto add = [&](Amax one) {
    for (const Scaling& scaling : quantizer.legal_scalings(one)) scalings.push_back(scaling);
  };
  add(amax.low);
  add(amax.high);
  if (std::isnan(near)) return scalings;

  // A scale rises with amax, and amax with its code.
  const uint32_t first = nearest_code(grid, amax.low.value);
  const uint32_t last = nearest_code(grid, amax.high.value);
  const auto amax_of = [&](uint32_t code) {
    return Amax{narrow(decode(grid, code)), amax.low.nan};
  };
  const auto first_that = [&](auto holds) {
    uint32_t begin = first;
    for (uint32_t end = last + 1; begin < end;) {
      const uint32_t middle = begin + (end - begin) / 2;
      holds(quantizer.scaling(amax_of(middle)).scale) ? end = middle : begin = middle + 1;
    }
    return begin;
  };
  add(amax_of(std::min(first_that([&](float scale) { return scale >= near; }), last)));
  add(amax_of(std::max(first_that([&](float scale) { return scale > near; }), first + 1) - 1));
  return scalings;
}

LegalCodes codes_within(const Quantizer& quantizer, const Interval& x,
                        std::span<const Scaling> scalings) {
  const Dtype out = quantizer.out();
  if (x.is_open()) return quantizer.legal_codes(0, {1, 1, false, true});
  LegalCodes all = quantizer.legal_codes(narrow(x.value), scalings.front());
  if (x.low == x.high && scalings.size() == 1) return all;
  for (const Scaling& scaling : scalings) {
    for (const double end : {x.low, x.high}) {
      const LegalCodes codes = quantizer.legal_codes(narrow(end), scaling);
      all.nan = all.nan || codes.nan || std::isnan(decode(out, codes.expected));
      if (std::isnan(decode(out, codes.low))) continue;
      if (!(decode(out, all.low) <= decode(out, codes.low))) all.low = codes.low;
      if (!(decode(out, all.high) >= decode(out, codes.high))) all.high = codes.high;
    }
  }
  return all;
}

}  // namespace fp8check
