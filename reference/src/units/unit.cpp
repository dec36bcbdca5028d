// Every value here is held exactly in a double: a product has at most 22 significant bits, or 30
// with e4m3 scales, and a sum of aligned terms at most 42.
#include "units/unit.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "numerics/exact_sum.h"
#include "numerics/format_traits.h"
#include "units/parametric_unit.h"

namespace fp8check {
namespace {

constexpr int kNoExponent = -900;  // of a zero product: below every other, and valid for pow2
constexpr int kMostProducts = 128;

// A value with its stored exponent. A subnormal counts at its format's least exponent, and a
// product is not renormalised: its exponent is the sum of its factors' exponents.
struct Term {
  double value = 0;
  int exponent = kNoExponent;
};

struct Step {
  std::span<const Term> products;
  bool nan_factor;
  Dtype accumulator;
  uint32_t c;
};

Term stored(double value, Dtype dtype) {
  return {value, std::max(exponent_of(value), format_of(dtype).min_exponent())};
}

Term accumulator_of(const Step& step) {
  return stored(decode(step.accumulator, step.c), step.accumulator);
}

// x moved to a multiple of 2^q.
double toward_zero(double x, int q) { return std::trunc(x * pow2(-q)) * pow2(q); }
double floored(double x, int q) { return std::floor(x * pow2(-q)) * pow2(q); }

// NaN or Inf if the terms hold or give one, and otherwise finite.
double plain_sum(std::span<const Term> products, double c) {
  for (const Term& product : products) c += product.value;
  return c;
}

// Every `stride`th product, cut to 24 bits below the largest exponent among them, and summed.
Term group_sum(std::span<const Term> products, size_t stride, double (*cut)(double, int)) {
  Term sum;
  for (size_t k = 0; k < products.size(); k += stride) {
    sum.exponent = std::max(sum.exponent, products[k].exponent);
  }
  for (size_t k = 0; k < products.size(); k += stride) {
    sum.value += cut(products[k].value, sum.exponent - 24);
  }
  return sum;
}

uint32_t positive_if_zero(Dtype dtype, uint32_t code) {
  return code == format_of(dtype).sign_bit() ? 0 : code;
}

uint32_t all_ones_nan(Dtype dtype) { return format_of(dtype).sign_bit() - 1; }

uint32_t take(const OneWindow& unit, const Step& step) {
  const Dtype dtype = step.accumulator;
  const Term c = accumulator_of(step);
  const double special = plain_sum(step.products, c.value);
  if (std::isnan(special)) return all_ones_nan(dtype);
  if (std::isinf(special)) return nearest_code(dtype, special);

  int top = unit.least_exponent + (dtype == Dtype::f16 ? 112 : 0);
  if (c.value != 0) top = std::max(top, c.exponent);
  for (const Term& product : step.products) top = std::max(top, product.exponent);

  const int q = top - unit.alignment_bits;
  double sum = toward_zero(c.value, q);
  for (const Term& product : step.products) sum += toward_zero(product.value, q);
  if (dtype == Dtype::f32) sum = toward_zero(sum, stored(sum, dtype).exponent - unit.result_bits);
  return positive_if_zero(dtype, nearest_code(dtype, sum));
}

uint32_t take(const InterleavedGroups& unit, const Step& step) {
  const Term c = accumulator_of(step);
  double special = c.value;
  for (const Term& product : step.products) {
    special += std::abs(product.value) >= 0x1p128 ? product.value * INFINITY : product.value;
  }
  if (std::isnan(special)) return 0xFFC00000;
  if (std::isinf(special)) return nearest_code(Dtype::f32, special);

  Term total;
  for (const Term& product : step.products) {
    total.exponent = std::max(total.exponent, product.exponent);
  }
  for (int group = 0; group < unit.groups; ++group) {
    const Term sum = group_sum(step.products.subspan(group), unit.groups, toward_zero);
    total.value += floored(sum.value, total.exponent - 24);
  }
  const int top = std::max(total.exponent, c.exponent);
  const bool dropped = unit.drops_tiny_c && c.exponent < top - 25;
  const double sum = floored(total.value, top - 32) + (dropped ? 0 : floored(c.value, top - 24));
  if (sum == 0) return 0;
  return nearest_code(Dtype::f32, floored(sum, stored(sum, Dtype::f32).exponent - 31));
}

uint32_t take(const FlooredHalves& unit, const Step& step) {
  const Term c = accumulator_of(step);
  if (step.nan_factor) return 0xFFC00A3D;
  if (std::isnan(plain_sum(step.products, 0))) return unit.invalid_nan;
  if (std::isnan(c.value)) return step.c | 0x00400000;
  const double special = plain_sum(step.products, c.value);
  if (std::isnan(special)) return unit.invalid_nan;
  if (std::isinf(special)) return nearest_code(Dtype::f32, special);

  const Term first = group_sum(step.products.first(unit.products / 2), 1, floored);
  const Term second = group_sum(step.products.last(unit.products / 2), 1, floored);
  const int q = std::max({first.exponent - 24, second.exponent - 24, c.exponent - 26});
  const bool dropped = std::abs(c.value) < pow2(q) && q > -126;
  const double sum =
      floored(first.value, q) + floored(second.value, q) + (dropped ? 0 : floored(c.value, q));
  return positive_if_zero(Dtype::f32, nearest_code(Dtype::f32, sum));
}

uint32_t take(const ExactStep& /*unit*/, const Step& step) {
  ExactSum sum;
  sum.add(decode(step.accumulator, step.c));
  for (const Term& product : step.products) sum.add(product.value);
  const double value = sum.value();
  return std::isnan(value) ? all_ones_nan(step.accumulator) : nearest_code(step.accumulator, value);
}

uint32_t take(const IntegerStep& unit, const Step& step) {
  const auto sum = static_cast<int64_t>(plain_sum(step.products, decode(Dtype::int32, step.c)));
  return static_cast<uint32_t>(unit.saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX)
                                              : sum);
}

// Element k of a row, times its block scale, as the format `seen_as` stores it.
Term factor(const Row& row, int64_t k, Dtype seen_as) {
  const Term term = stored(row.value(k), seen_as);
  if (row.scales == nullptr) return term;
  const BlockScale scale = row.scale(k);
  return {term.value * scale.value, term.exponent + scale.exponent};
}

// One step over the products at position(0), position(1), ...
template <class Kind, class Position>
uint32_t take_step(const Kind& family, bool widened, const Row& a, const Row& b, int64_t k,
                   Dtype accumulator, uint32_t c, Position position) {
  thread_local std::array<Term, kMostProducts> storage;
  const std::span<Term> products(storage.data(), family.products);
  bool nan_factor = false;
  for (int i = 0; i < family.products; ++i) {
    products[i] = {};
    if (position(i) >= k) continue;
    const Term x = factor(a, position(i), widened && is_fp8(a.dtype) ? Dtype::f16 : a.dtype);
    const Term y = factor(b, position(i), widened && is_fp8(b.dtype) ? Dtype::f16 : b.dtype);
    nan_factor = nan_factor || std::isnan(x.value) || std::isnan(y.value);
    if (x.value * y.value != 0) products[i] = {x.value * y.value, x.exponent + y.exponent};
  }
  return take(family, Step{products, nan_factor, accumulator, c});
}

template <class Kind>
uint32_t chain(const Kind& family, Expansion expansion, const Row& a, const Row& b, int64_t k,
               Dtype accumulator, uint32_t c) {
  if (expansion == Expansion::none) {
    for (int64_t start = 0; start < k; start += family.products) {
      c = take_step(family, false, a, b, k, accumulator, c, [&](int64_t i) { return start + i; });
    }
    return c;
  }
  for (int64_t start = 0; start < k; start += 2 * family.products) {
    uint32_t d = expansion == Expansion::chained ? c : 0;
    for (const int64_t pair : {0, 2}) {
      d = take_step(family, true, a, b, k, accumulator, d,
                    [&](int64_t i) { return start + i / 2 * 4 + pair + i % 2; });
    }
    if (expansion == Expansion::adds_c_last) {
      // Rounding to double first is harmless: it has over twice the bits of either format.
      const double sum = decode(accumulator, d) + decode(accumulator, c);
      d = std::isnan(sum) ? all_ones_nan(accumulator) : nearest_code(accumulator, sum);
    }
    c = d;
  }
  return c;
}

uint32_t chain(const ParametricUnit& family, Expansion /*expansion*/, const Row& a, const Row& b,
               int64_t k, Dtype /*accumulator*/, uint32_t c) {
  return dot(family, products_of(a, b, k), k, c);
}

}  // namespace

std::string_view name_of(Evidence evidence) {
  constexpr std::array<std::string_view, 3> kNames{"measured", "published", "assumed"};
  return kNames[static_cast<size_t>(evidence)];
}

bool is_narrow(const Unit& unit) {
  if (const auto* parametric = std::get_if<ParametricUnit>(&unit.family)) {
    return fewest_bits(*parametric) < 23;
  }
  const auto* window = std::get_if<OneWindow>(&unit.family);
  return window != nullptr && std::min(window->alignment_bits, window->result_bits) < 23;
}

double Row::value(int64_t k) const {
  uint16_t code = std::to_integer<uint8_t>(codes[k]);
  if (size_of(dtype) == 2) std::memcpy(&code, codes + 2 * k, 2);
  return decode(dtype, code);
}

BlockScale Row::scale(int64_t k) const {
  if (scales == nullptr) return {1, 0};
  const Format& format = format_of(scale_format.dtype);
  const uint8_t code = scales[k / scale_format.block];
  const auto field = static_cast<int>((code & ~format.sign_bit()) >> format.fraction_bits);
  return {decode(format, code), std::max(field - format.bias, format.min_exponent())};
}

uint32_t dot(const Unit& unit, const Row& a, const Row& b, int64_t k, Dtype accumulator,
             uint32_t c) {
  return std::visit(
      [&](const auto& family) { return chain(family, unit.expansion, a, b, k, accumulator, c); },
      unit.family);
}

}  // namespace fp8check
