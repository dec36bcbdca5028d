#include "units/parametric_unit.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "numerics/exact_sum.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Cut = ParametricUnit::Cut;
using Stage = ParametricUnit::Stage;
using Subnormal = ParametricUnit::Subnormal;

constexpr int kLeastNormal = -126;
constexpr int kLeastBit = -149;

// A product, with the step and the group that it is added in.
struct PlacedTerm {
  double value;
  int exponent;
  int64_t step;
  int64_t group;
  bool nan_factor;
};

// An ExactSum that costs one addition for as long as a double holds it.
class Sum {
 public:
  void add(double x) {
    const double sum = small_ + x;
    if (!large_ && sum - small_ == x && sum - x == small_) {
      small_ = sum;
      return;
    }
    if (!large_) large_.emplace().add(small_);
    large_->add(x);
  }
  [[nodiscard]] double value() const { return large_ ? large_->value() : small_; }

 private:
  double small_ = 0;
  std::optional<ExactSum> large_;
};

double whole(double x, Rounding rounding) {
  switch (rounding) {
    case Rounding::toward_zero:
      return std::trunc(x);
    case Rounding::down:
      return std::floor(x);
    case Rounding::up:
      return std::ceil(x);
    case Rounding::nearest_away:
      return std::round(x);
    case Rounding::nearest_even:
      break;
  }
  return std::rint(x);
}

double cut(double x, int top, Cut how) {
  if (how.bits == ParametricUnit::kAll || x == 0) return x;
  return whole(x * pow2(how.bits - top), how.rounding) * pow2(top - how.bits);
}

int own_exponent(double x) { return std::max(exponent_of(x), ParametricUnit::kNoFloor); }

float as_float(uint32_t code) { return std::bit_cast<float>(code); }
uint32_t as_code(double x) { return std::bit_cast<uint32_t>(static_cast<float>(x)); }

// For products whose plain sum is `products`, where that plus c is not finite.
uint32_t special_result(const ParametricUnit& unit, bool nan_factor, double products, uint32_t c) {
  if (nan_factor) return unit.nan;
  if (std::isnan(products)) return unit.invalid_nan;
  if (std::isnan(as_float(c))) return unit.passes_nan_c ? c | 0x00400000 : unit.nan;
  const double sum = products + as_float(c);
  return std::isnan(sum) ? unit.invalid_nan : as_code(sum);
}

// The sum of the groups, and the top of their window. `terms` are sorted by group.
int add_groups(const ParametricUnit& unit, std::span<const PlacedTerm> terms, int c_exponent,
               Sum& total) {
  const bool cuts_groups =
      unit.group_sum.bits != ParametricUnit::kAll || unit.group.bits != ParametricUnit::kAll;
  std::array<double, 128> sums;  // NOLINT(*-member-init): only the first `count` are read
  size_t count = 0;
  int top = unit.c_enters == Stage::total ? ParametricUnit::kNoFloor : c_exponent;
  for (size_t begin = 0, end = 0; begin < terms.size(); begin = end) {
    int window = unit.c_enters == Stage::products ? c_exponent : ParametricUnit::kNoFloor;
    for (; end < terms.size() && terms[end].group == terms[begin].group; ++end) {
      window = std::max(window, terms[end].exponent);
    }
    Sum group;
    for (const PlacedTerm& term : terms.subspan(begin, end - begin)) {
      const double kept = cut(term.value, window, unit.product);
      group.add(kept);
      if (!cuts_groups) total.add(kept);
    }
    const double sum = cut(group.value(), own_exponent(group.value()), unit.group_sum);
    top = std::max(top, unit.normalises_groups ? own_exponent(sum) : window);
    sums[count++] = sum;
  }
  for (size_t i = 0; i < count && cuts_groups; ++i) total.add(cut(sums[i], top, unit.group));
  return top;
}

uint32_t result_of(const ParametricUnit& unit, double sum) {
  const int least =
      unit.subnormal_results == Subnormal::normalised ? kLeastBit + unit.result.bits : kLeastNormal;
  double x = cut(sum, std::max(exponent_of(sum), least), unit.guard);
  x = cut(x, std::max(exponent_of(x), least), unit.result);
  if (x == 0 || (unit.subnormal_results == Subnormal::flushed && std::abs(x) < FLT_MIN)) {
    return as_code(sum < 0 && unit.minus_zero != ParametricUnit::MinusZero::never ? -0.0 : 0.0);
  }
  if (std::abs(x) <= FLT_MAX) return as_code(x);
  const bool stays =
      unit.saturates && std::abs(whole(std::copysign(0.75, x), unit.result.rounding)) == 0;
  return as_code(std::copysign(stays ? 0x1p128 - pow2(127 - unit.result.bits) : INFINITY, x));
}

uint32_t add_step(const ParametricUnit& unit, std::span<const PlacedTerm> terms, uint32_t c_code) {
  double c = as_float(c_code);
  double plain = 0;
  bool nan_factor = false;
  bool minus_zeros = true;
  for (const PlacedTerm& term : terms) {
    const bool overflows = unit.products_overflow && std::abs(term.value) >= 0x1p128;
    plain += overflows ? term.value * INFINITY : term.value;
    nan_factor = nan_factor || term.nan_factor;
    minus_zeros = minus_zeros && term.value == 0 && std::signbit(term.value);
  }
  if (!std::isfinite(plain + c)) return special_result(unit, nan_factor, plain, c_code);
  if (unit.minus_zero == ParametricUnit::MinusZero::ieee && minus_zeros &&
      c_code == as_code(-0.0) && std::ssize(terms) == products_per_step(unit)) {
    return c_code;
  }

  if (unit.subnormal_c == Subnormal::flushed && std::abs(c) < FLT_MIN) c = 0;
  const int least = unit.subnormal_c == Subnormal::normalised ? kLeastBit : kLeastNormal;
  const int c_exponent = c == 0 ? unit.zero_c_exponent : std::max(exponent_of(c), least);

  Sum sum;
  int top = add_groups(unit, terms, c_exponent - unit.c_lead, sum);
  if (unit.normalises_total) top = own_exponent(sum.value());
  top = std::max(top, c_exponent - unit.c_lead);
  if (unit.total.bits != ParametricUnit::kAll) {
    const double total = cut(sum.value(), top, unit.total);
    sum = {};
    sum.add(total);
  }
  if (unit.c_reach == ParametricUnit::kAll || c_exponent >= top - unit.c_reach)
    sum.add(cut(c, top, unit.c));
  return result_of(unit, sum.value());
}

uint32_t ieee_sum(const ParametricUnit& unit, uint32_t d, uint32_t c) {
  const float sum = as_float(d) + as_float(c);
  if (!std::isnan(sum)) return as_code(sum);
  return std::isnan(as_float(d)) ? d : special_result(unit, false, as_float(d), c);
}

// Whether m products lose no more than U(bits, m) of docs/bounds.md, which allows 1.25 cuts of that
// width for each product, and 2 more for a last, partial step.
bool loses_no_more_than(const ParametricUnit& unit, int bits) {
  const auto loss = [&](Cut how) {
    return how.bits == ParametricUnit::kAll ? 0 : pow2(bits - 1 - how.bits);
  };
  const int steps = unit.length / products_per_step(unit);
  const double c_loss = std::max(loss(unit.c), loss({unit.c_reach}));
  const double each_step = loss(unit.total) + c_loss + loss(unit.guard) + loss(unit.result);
  for (int m = 1; m <= unit.length; ++m) {
    // The first m of k reach this many steps and groups. The first step of zeros can cut c again.
    const int low_bits = static_cast<int>(std::bit_ceil(static_cast<unsigned>(m))) - 1;
    const auto reached = [&](int mask) { return 1 << std::popcount(0U + (mask & low_bits)); };
    const double lost =
        m * loss(unit.product) +
        reached(unit.step_mask | unit.group_mask) * (loss(unit.group_sum) + loss(unit.group)) +
        reached(unit.step_mask) * each_step + (reached(unit.step_mask) < steps ? c_loss : 0) +
        (unit.adds_c_last ? loss({24}) : 0);
    const bool is_f32 = bits == 24 && unit.length == 1 && lost <= 2;
    if (lost > 1.25 * m + (m < unit.length ? 2 : 0) && !is_f32) return false;
  }
  return true;
}

ParametricUnit as_parametric(const OneWindow& unit) {
  const Cut window{unit.alignment_bits};
  ParametricUnit same;
  same.length = unit.products;
  same.product = same.c = window;
  same.result = {unit.result_bits};
  same.c_enters = Stage::products;
  same.zero_c_exponent = unit.least_exponent;
  return same;
}

ParametricUnit as_parametric(const InterleavedGroups& unit) {
  ParametricUnit same;
  same.length = unit.products;
  same.group_mask = unit.groups - 1;
  same.product = {24};
  same.group = same.c = {24, Rounding::down};
  same.total = {32, Rounding::down};
  same.guard = {31, Rounding::down};
  same.c_reach = unit.drops_tiny_c ? 25 : ParametricUnit::kAll;
  same.zero_c_exponent = kLeastNormal;
  same.products_overflow = true;
  same.minus_zero = ParametricUnit::MinusZero::underflow;
  same.nan = same.invalid_nan = 0xFFC00000;
  return same;
}

ParametricUnit as_parametric(const FlooredHalves& unit) {
  ParametricUnit same;
  same.length = unit.products;
  same.group_mask = unit.products / 2;
  same.product = same.group = same.c = {24, Rounding::down};
  same.c_enters = Stage::groups;
  same.c_lead = 2;
  same.c_reach = 24;
  same.zero_c_exponent = kLeastNormal;
  same.nan = 0xFFC00A3D;
  same.invalid_nan = unit.invalid_nan;
  same.passes_nan_c = true;
  return same;
}

ParametricUnit as_parametric(const ExactStep& unit) {
  ParametricUnit same;
  same.length = unit.products;
  same.minus_zero = ParametricUnit::MinusZero::underflow;
  return same;
}

ParametricUnit as_parametric(const IntegerStep& /*unit*/) {
  throw std::logic_error("an integer instruction has no parametric form");
}
ParametricUnit as_parametric(const ParametricUnit& unit) { return unit; }

}  // namespace

std::vector<Product> products_of(const Row& a, const Row& b, int64_t k) {
  std::vector<Product> products;
  products.reserve(k);
  for (int64_t i = 0; i < k; ++i) {
    Product product{1, i, {}, false, false};
    for (const Row* row : {&a, &b}) {
      const double value = row->value(i);
      const BlockScale scale = row->scale(i);
      const int own = exponent_of(value);
      const int least = format_of(row->dtype).min_exponent();
      product.value *= value * scale.value;
      product.exponents[0] += std::max(own, least) + scale.exponent;
      product.exponents[1] += std::max(own, format_of(Dtype::f16).min_exponent()) + scale.exponent;
      product.exponents[2] += own + scale.exponent;
      product.subnormal_factor = product.subnormal_factor || own < least;
      product.nan_factor = product.nan_factor || std::isnan(value) || std::isnan(scale.value);
    }
    if (product.value != 0 || std::signbit(product.value)) products.push_back(product);
  }
  return products;
}

uint32_t dot(const ParametricUnit& unit, std::span<const Product> products, int64_t k, uint32_t c) {
  thread_local std::vector<PlacedTerm> storage;
  std::vector<PlacedTerm>& terms = storage;
  terms.clear();
  const bool flushes = unit.subnormal_factors == Subnormal::flushed;
  for (const Product& product : products) {
    const double value = flushes && product.subnormal_factor ? product.value * 0 : product.value;
    const int exponent =
        value == 0 || unit.normalises_products
            ? own_exponent(value)
            : product.exponents[flushes ? 0 : static_cast<int>(unit.subnormal_factors)];
    terms.push_back({value, exponent, product.k & (-unit.length | unit.step_mask),
                     product.k & unit.group_mask, product.nan_factor});
  }
  const auto place = [](const PlacedTerm& term) { return term.step << 7 | term.group; };
  if (!std::ranges::is_sorted(terms, {}, place)) std::ranges::sort(terms, {}, place);

  size_t end = 0;
  std::optional<uint32_t> settled;  // a c that a step of zeros is known to leave alone
  for (int64_t start = 0; start < k; start += unit.length) {
    uint32_t d = unit.adds_c_last ? 0 : c;
    int step = 0;
    do {
      const size_t begin = end;
      while (end < terms.size() && terms[end].step == start + step) ++end;
      if (begin < end || d != settled) {
        const uint32_t before = d;
        d = add_step(unit, std::span(terms).subspan(begin, end - begin), d);
        if (begin == end && d == before) settled = d;
      }
      step = (step - unit.step_mask) & unit.step_mask;  // the next subset of the mask
    } while (step != 0);
    c = unit.adds_c_last ? ieee_sum(unit, d, c) : d;
  }
  return c;
}

int products_per_step(const ParametricUnit& unit) {
  return unit.length >> std::popcount(static_cast<unsigned>(unit.step_mask));
}

int groups_per_step(const ParametricUnit& unit) {
  return 1 << std::popcount(static_cast<unsigned>(unit.group_mask));
}

int fewest_bits(const ParametricUnit& unit) {
  int fewest = unit.c_reach;
  for (const auto member : kCuts) fewest = std::min(fewest, (unit.*member).bits);
  return fewest;
}

bool needs_promotion(const Unit& unit) {
  const auto* family = std::get_if<ParametricUnit>(&unit.family);
  if (family == nullptr) return is_narrow(unit);
  ParametricUnit against_c = *family;
  against_c.group_sum = {};
  if (against_c.c_enters != Stage::products) against_c.product = {};
  if (against_c.c_enters == Stage::total) against_c.group = {};
  return !family->adds_c_last && fewest_bits(against_c) < 23;
}

bool bounds_hold_for(const ParametricUnit& unit) {
  const int bits = fewest_bits(unit) < 23 ? 14 : 24;
  return fewest_bits(unit) >= 13 && unit.subnormal_factors != Subnormal::flushed &&
         loses_no_more_than(unit, bits);
}

ParametricUnit as_parametric(const Unit& unit) {
  ParametricUnit same =
      std::visit([](const auto& family) { return as_parametric(family); }, unit.family);
  if (unit.expansion != Expansion::none) {
    same.length *= 2;
    same.step_mask = 2;
    same.subnormal_factors = Subnormal::widened;
    same.adds_c_last = unit.expansion == Expansion::adds_c_last;
  }
  return same;
}

}  // namespace fp8check
