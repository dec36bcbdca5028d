#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "numerics/format_traits.h"
#include "reference/gemm_cases.h"
#include "units/arch.h"

namespace fp8check::testing {
namespace {

// The worst legal unit: steps of 8, in which every term and the result are floored to 14 bits.
float floored_sum(const Row& a, const Row& b, int64_t k, float c) {
  const auto factor = [](const Row& row, int64_t i, int& exponent) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(row.codes) + i * size_of(row.dtype);
    const double x = decode(row.dtype, bytes[0] | (size_of(row.dtype) == 2 ? bytes[1] << 8 : 0));
    const int scale = row.scales == nullptr ? 0 : row.scales[i / kMxBlock] - 127;
    exponent += std::max(exponent_of(x), format_of(row.dtype).min_exponent()) + scale;
    return std::ldexp(x, scale);
  };
  const auto cut = [](double x, int top) {
    return std::ldexp(std::floor(std::ldexp(x, 13 - top)), top - 13);
  };
  for (int64_t start = 0; start < k; start += 8) {
    std::vector<double> terms{c};
    int top = std::max(exponent_of(c), -126);
    for (int64_t i = start; i < std::min(start + 8, k); ++i) {
      int exponent = 0;
      const double x = factor(a, i, exponent);
      terms.push_back(x * factor(b, i, exponent));
      if (terms.back() != 0) top = std::max(top, exponent);
    }
    double sum = 0;
    for (const double term : terms) sum += std::isfinite(term) ? cut(term, top) : term;
    c = static_cast<float>(std::isfinite(sum) ? cut(sum, exponent_of(sum)) : sum);
  }
  return c;
}

// A run's sum with its two scales.
struct Term {
  float sum, a_scale = 1, b_scale = 1;
};

template <class T, class Value>
void reorder(std::vector<T>& items, Random& random, Value value) {
  const int64_t order = random.below(4);
  if (order == 1) std::reverse(items.begin(), items.end());
  for (int64_t i = std::ssize(items); order >= 2 && i > 1; --i) {
    std::swap(items[i - 1], items[random.below(i)]);
  }
  // One sign first makes the largest partial sums.
  if (order == 3) std::partition(items.begin(), items.end(), [&](T x) { return value(x) > 0; });
}

template <class Real>
Real add_terms(std::vector<Term> terms, bool one_scale, Random& random) {
  reorder(terms, random, [](Term term) { return term.sum; });
  if (one_scale && random.below(2) == 0) {
    const Term first = terms[0];
    Real sum = 0;
    for (const Term& term : terms) sum += term.sum;
    return sum * first.a_scale * first.b_scale;
  }
  const int64_t order = random.below(3);
  const bool fused = random.below(2) == 0;
  Real sum = 0;
  for (const Term& term : terms) {
    Real x = term.sum;
    Real y = order == 1 ? term.b_scale : term.a_scale;
    (order == 0 ? y : x) *= order == 1 ? term.a_scale : term.b_scale;
    sum = fused ? std::fma(x, y, sum) : sum + x * y;
  }
  return sum;
}

// Sums [begin, end) in f32 or f64, starting from a bias.
using SliceSum = std::function<double(int64_t begin, int64_t end, float bias)>;

double add_slices(const Gemm& gemm, Random& random, const SliceSum& slice_sum) {
  const GemmContract& contract = gemm.contract;
  const bool narrow = contract.partials != Dtype::f32;
  const int64_t cuts = ceil_div(gemm.k(), kCut);
  const int64_t most = narrow && contract.splits > 0 ? contract.splits : 2 * cuts;
  std::vector<int64_t> ends{gemm.k()};
  for (int64_t i = random.below(2) * random.below(most); i > 0; --i) {
    ends.push_back(random.below(cuts) * kCut);
  }
  std::sort(ends.begin(), ends.end());

  float bias = gemm.bias.empty() || contract.bias_after_round ? 0 : gemm.bias[0];
  const bool bias_first = random.below(2) == 0;
  const auto narrowed = [&](double x, bool truncated) {
    if (!narrow || !truncated) return round_to(contract.partials, x);
    return decode(contract.partials,
                  encode(contract.partials, x, Rounding::toward_zero, Overflow::ieee));
  };
  std::vector<double> slices;
  int64_t begin = 0;
  for (const int64_t end : ends) {
    if (end == begin) continue;
    const double sum = slice_sum(begin, end, bias_first ? std::exchange(bias, 0) : 0);
    slices.push_back(narrowed(sum, contract.truncates()));
    begin = end;
  }
  reorder(slices, random, [](double x) { return x; });
  double sum = 0;
  const bool truncates_sums = contract.truncates() && random.below(2) == 0;
  for (const double slice : slices) sum = narrowed(sum + slice, truncates_sums);
  return static_cast<float>(sum) + bias;
}

std::vector<uint8_t> e8m0_scales(const Gemm& gemm, const Operand& operand) {
  std::vector<uint8_t> codes;
  for (int64_t k = 0; k < gemm.k(); k += kMxBlock) {
    const float scale = operand.scale(0, gemm.group_at(k));
    if (round_to(Dtype::e8m0, scale) != scale) return {};
    codes.push_back(nearest_code(Dtype::e8m0, scale));
  }
  return codes;
}

float dequantized(const Gemm& gemm, const Operand& operand, int64_t k) {
  return static_cast<float>(operand.codes.value(k)) * operand.scale(0, gemm.group_at(k));
}

}  // namespace

AnyUnit any_unit(const Unit& unit) {
  return {unit.name, is_narrow(unit), [unit](const Row& a, const Row& b, int64_t k, float c) {
            if (is_integer(a.dtype)) {
              return c +
                     static_cast<float>(static_cast<int32_t>(dot(unit, a, b, k, Dtype::int32, 0)));
            }
            return std::bit_cast<float>(dot(unit, a, b, k, Dtype::f32, std::bit_cast<uint32_t>(c)));
          }};
}

std::vector<AnyUnit> legal_units(Dtype dtype) {
  std::vector<AnyUnit> units;
  for (const Arch& arch : all_archs()) {
    for (Unit unit : units_for(arch, dtype, dtype)) {
      unit.name += " of " + arch.name;
      units.push_back(any_unit(unit));
    }
  }
  if (is_integer(dtype)) return units;
  for (const OneWindow window : {OneWindow{8, 13, 13, -133}, OneWindow{32, 13, 13, -133},
                                 OneWindow{16, 25, 13, -133}, OneWindow{8, 23, 23, -133}}) {
    units.push_back(any_unit({"window", window, Evidence::assumed}));
  }
  units.push_back({"floored", true, floored_sum});
  return units;
}

double legal_sum(const Gemm& gemm, const AnyUnit& unit, Random& random) {
  const std::vector<uint8_t> a_scales = e8m0_scales(gemm, gemm.a);
  const std::vector<uint8_t> b_scales = e8m0_scales(gemm, gemm.b);
  const bool in_unit = !a_scales.empty() && !b_scales.empty() &&
                       !is_integer(gemm.a.codes.dtype()) && random.below(2) == 0;
  const bool emptied = unit.narrow && gemm.contract.promoted;
  const int64_t longest = emptied ? kPromotion : round_up(gemm.k(), kCut);
  const bool uneven = random.below(2) == 0;

  return add_slices(gemm, random, [&](int64_t begin, int64_t slice_end, float bias) {
    std::vector<Term> terms;
    while (begin < slice_end) {
      int64_t end = begin + (uneven ? kCut * (1 + random.below(longest / kCut)) : longest);
      if (gemm.a.groups > 1 && (emptied || !in_unit)) {
        end = std::min(end, round_up(begin + 1, gemm.group));
      }
      end = std::min(end, slice_end);
      Row a = gemm.a.row(0, begin);
      Row b = gemm.b.row(0, begin);
      if (in_unit) {
        a.scales = &a_scales[begin / kMxBlock];
        b.scales = &b_scales[begin / kMxBlock];
        terms.push_back({unit.sum(a, b, end - begin, emptied ? 0 : std::exchange(bias, 0))});
      } else {
        terms.push_back({unit.sum(a, b, end - begin, 0), gemm.a.scale(0, gemm.group_at(begin)),
                         gemm.b.scale(0, gemm.group_at(begin))});
      }
      begin = end;
    }
    const bool one_scale = gemm.a.groups == 1;
    return random.below(4) == 0 ? add_terms<double>(terms, one_scale, random) + bias
                                : add_terms<float>(terms, one_scale, random) + bias;
  });
}

bool can_dequantize(const Gemm& gemm) {
  for (const Operand* operand : {&gemm.a, &gemm.b}) {
    for (int64_t k = 0; k < gemm.k(); ++k) {
      const double x = std::abs(operand->codes.value(k) * operand->scale(0, gemm.group_at(k)));
      if (x > FLT_MAX || (x != 0 && x < FLT_MIN)) return false;
    }
  }
  return true;
}

double dequantized_sum(const Gemm& gemm, Random& random) {
  const bool fused = random.below(2) == 0;
  return add_slices(gemm, random, [&](int64_t begin, int64_t end, float sum) {
    for (int64_t k = begin; k < end; ++k) {
      const float a = dequantized(gemm, gemm.a, k);
      const float b = dequantized(gemm, gemm.b, k);
      sum = fused ? std::fma(a, b, sum) : sum + a * b;
    }
    return sum;
  });
}

}  // namespace fp8check::testing
