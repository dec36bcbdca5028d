// A ParametricUnit on lanes of doubles, with exponents held as their powers. A lane becomes
// NaN, and is left to the scalar model, if it meets Inf or NaN, or a sum that a double cannot hold.
#include "fast/parametric_kernel.h"

#include <cfloat>
#include <memory>
#include <numeric>

#include "fast/simd.h"
#include "units/parametric_unit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fast/parametric_kernel.cpp"
#include <hwy/foreach_target.h>  // before the headers that are compiled for each target

#include "fast/steps-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {
namespace {

using Subnormal = ParametricUnit::Subnormal;
using Stage = ParametricUnit::Stage;

constexpr double kNoPower = pow2(ParametricUnit::kNoFloor);

// Factors in the order of their steps and groups.
using ParametricStrip = std::array<Factors, kDepth>;

HWY_INLINE F64 rounded(F64 x, Rounding rounding) {
  if (rounding == Rounding::toward_zero) return hn::Trunc(x);
  if (rounding == Rounding::down) return hn::Floor(x);
  if (rounding == Rounding::nearest_even) return hn::Round(x);
  if (rounding == Rounding::up) return hn::Ceil(x);
  const F64 part = hn::Trunc(x);
  return hn::Add(part, hn::Trunc(times(hn::Sub(x, part), 2)));
}

HWY_INLINE F64 kept(F64 x, F64 top, ParametricUnit::Cut how) {
  if (how.bits == ParametricUnit::kAll) return x;
  return hn::Mul(rounded(hn::Mul(x, inverse(top, how.bits)), how.rounding),
                 times(top, pow2(-how.bits)));
}

HWY_INLINE F64 own_power(F64 x, double least = kNoPower) {
  return hn::Min(hn::Max(power_of(x), all(least)), all(0x1p600));
}

HWY_INLINE F64 add_exactly(F64 x, F64 y) {
  const F64 sum = hn::Add(x, y);
  const auto exact = hn::And(hn::Eq(hn::Sub(sum, x), y), hn::Eq(hn::Sub(sum, y), x));
  return hn::IfThenElse(exact, sum, all(NAN));
}

HWY_INLINE F64 below(F64 x, F64 limit, F64 result) {
  return hn::IfThenElse(hn::Lt(x, limit), result, all(NAN));
}

HWY_INLINE F64 flushed(F64 x) { return hn::IfThenZeroElse(hn::Lt(hn::Abs(x), all(FLT_MIN)), x); }

class ParametricKernel {
 public:
  explicit ParametricKernel(const ParametricUnit& unit)
      : unit_(unit), groups_(groups_per_step(unit)), in_group_(products_per_step(unit) / groups_) {
    // The bits of k, from the least significant in a strip's order to the most.
    int next = 0;
    const int others = ~(unit.step_mask | unit.group_mask);
    for (const int mask :
         {others & (unit.length - 1), unit.group_mask, unit.step_mask, -unit.length}) {
      for (int bit = 1; bit < kDepth; bit *= 2) {
        if ((mask & bit) == 0) continue;
        for (int k = 0; k < kDepth; ++k) place_[k] |= (k & bit) != 0 ? 1 << next : 0;
        ++next;
      }
    }
  }

  void unpack(const Panel& strip, int64_t k, ParametricStrip& to) const {
    const int64_t depth = (k + unit_.length - 1) / unit_.length * unit_.length;
    alignas(64) float values[kDepth][kStrip];
    decode_strip(strip, k, depth, values);
    const Subnormal rule = unit_.subnormal_factors;
    const Dtype seen_as = rule == Subnormal::widened ? Dtype::f16 : strip.first.dtype;
    const F64 least =
        all(rule == Subnormal::normalised ? 0 : pow2(format_of(seen_as).min_exponent()));
    alignas(64) double scales[kStrip];
    std::fill_n(scales, kStrip, 1.0);
    for (int64_t i = 0; i < depth; ++i) {
      if (strip.first.scales != nullptr && i < k && i % kMxBlock == 0) {
        for (int64_t row = 0; row < strip.rows; ++row) {
          scales[row] = decode(Dtype::e8m0, *strip.part(row, 1, i).first.scales);
        }
      }
      for (int64_t row = 0; row < kStrip; row += kLanes64) {
        F64 value = load_widened(values[i] + row);
        if (rule == Subnormal::flushed)
          value = hn::IfThenZeroElse(hn::Lt(hn::Abs(value), least), value);
        const F64 scale = hn::Load(kF64, scales + row);
        const F64 power = hn::Mul(hn::Max(power_of(value), least), scale);
        const auto counts = hn::And(hn::Gt(hn::Abs(value), all(0)), hn::Lt(power, all(INFINITY)));
        hn::Store(hn::Mul(value, scale), kF64, to[place_[i]].value + row);
        hn::Store(hn::IfThenElseZero(counts, power), kF64, to[place_[i]].power + row);
      }
    }
  }

  // Continues the chains of kRows rows and one vector of columns over k.
  void advance(Step step, int64_t k, Sums& c) const {
    const int products = groups_ * in_group_;
    for (int64_t start = 0; start < k; start += unit_.length) {
      Sums d;
      for (int r = 0; r < kRows; ++r) d[r] = unit_.adds_c_last ? all(0) : c[r];
      for (int done = 0; done < unit_.length; done += products) {
        take_step(step, d);
        step.a += products;
        step.b += products;
      }
      for (int r = 0; r < kRows; ++r) {
        c[r] = unit_.adds_c_last ? nearest_f32(hn::Add(d[r], c[r])) : d[r];
      }
    }
  }

 private:
  static HWY_INLINE F64 product(const Step& step, int k, int r) {
    return times(hn::Load(kF64, step.b[k].value + step.column), step.a[k].value[step.row + r]);
  }

  [[nodiscard]] HWY_INLINE Sums window_of(const Step& step, int first) const {
    Sums top =
        top_of(step, {first, unit_.normalises_products ? first : first + in_group_, 1}, kNoPower);
    for (int k = first; k < first + in_group_ && unit_.normalises_products; ++k) {
      for (int r = 0; r < kRows; ++r) top[r] = hn::Max(top[r], own_power(product(step, k, r)));
    }
    return top;
  }

  template <Rounding kRounding>
  [[nodiscard]] HWY_INLINE Sums cut_products(const Step& step, int first, const Sums& top) const {
    Sums scale;
    Sums sum;
    for (int r = 0; r < kRows; ++r) {
      scale[r] = inverse(top[r], unit_.product.bits);
      sum[r] = all(0);
    }
    for (int k = first; k < first + in_group_; ++k) {
      for (int r = 0; r < kRows; ++r) {
        sum[r] = hn::Add(sum[r], rounded(hn::Mul(product(step, k, r), scale[r]), kRounding));
      }
    }
    for (int r = 0; r < kRows; ++r)
      sum[r] = hn::Mul(sum[r], times(top[r], pow2(-unit_.product.bits)));
    return sum;
  }

  [[nodiscard]] HWY_INLINE Sums group_of(const Step& step, int first, const Sums& top) const {
    using enum Rounding;
    const Rounding rounding = unit_.product.rounding;
    if (unit_.product.bits != ParametricUnit::kAll && rounding == toward_zero) {
      return cut_products<toward_zero>(step, first, top);
    }
    if (unit_.product.bits != ParametricUnit::kAll && rounding == down) {
      return cut_products<down>(step, first, top);
    }
    Sums sum;
    for (F64& x : sum) x = all(0);
    for (int k = first; k < first + in_group_; ++k) {
      for (int r = 0; r < kRows; ++r) {
        sum[r] = add_exactly(sum[r], kept(product(step, k, r), top[r], unit_.product));
      }
    }
    return sum;
  }

  HWY_INLINE void take_step(const Step& step, Sums& c) const {
    const double least_c = unit_.subnormal_c == Subnormal::normalised ? 0x1p-149 : 0x1p-126;
    Sums c_power;
    Sums c_top;
    Sums top;
    for (int r = 0; r < kRows; ++r) {
      if (unit_.subnormal_c == Subnormal::flushed) c[r] = flushed(c[r]);
      c_power[r] = hn::IfThenElse(hn::Eq(c[r], all(0)), all(pow2(unit_.zero_c_exponent)),
                                  own_power(c[r], least_c));
      c_top[r] = times(c_power[r], pow2(-unit_.c_lead));
      top[r] = unit_.c_enters == Stage::total ? all(kNoPower) : hn::Max(c_top[r], all(kNoPower));
    }
    std::array<Sums, kDepth> sums;  // NOLINT(*-member-init): only the first groups_ are read
    for (int group = 0; group < groups_; ++group) {
      Sums window = window_of(step, group * in_group_);
      for (int r = 0; r < kRows && unit_.c_enters == Stage::products; ++r) {
        window[r] = hn::Max(window[r], c_top[r]);
      }
      sums[group] = group_of(step, group * in_group_, window);
      for (int r = 0; r < kRows; ++r) {
        F64& sum = sums[group][r];
        if (unit_.group_sum.bits != ParametricUnit::kAll)
          sum = kept(sum, own_power(sum), unit_.group_sum);
        if (unit_.products_overflow) sum = below(window[r], all(0x1p127), sum);
        top[r] = hn::Max(top[r], unit_.normalises_groups ? own_power(sum) : window[r]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      F64 total = kept(sums[0][r], top[r], unit_.group);
      for (int group = 1; group < groups_; ++group) {
        total = add_exactly(total, kept(sums[group][r], top[r], unit_.group));
      }
      const F64 last = hn::Max(unit_.normalises_total ? own_power(total) : top[r], c_top[r]);
      const double reach = unit_.c_reach == ParametricUnit::kAll ? 0 : pow2(-unit_.c_reach);
      const F64 addend =
          hn::IfThenZeroElse(hn::Lt(c_power[r], times(last, reach)), kept(c[r], last, unit_.c));
      c[r] = result_of(add_exactly(kept(total, last, unit_.total), addend));
    }
  }

  [[nodiscard]] HWY_INLINE F64 result_of(F64 x) const {
    const double least =
        pow2(unit_.subnormal_results == Subnormal::normalised ? unit_.result.bits - 149 : -126);
    x = kept(x, own_power(x, least), unit_.guard);
    x = kept(x, own_power(x, least), unit_.result);
    if (unit_.subnormal_results == Subnormal::flushed) x = flushed(x);
    return below(hn::Abs(x), all(0x1p128), x);
  }

  ParametricUnit unit_;
  int groups_, in_group_;
  std::array<uint8_t, kDepth> place_{};
};

using StripSums = double[kStrip][kStrip];

// One strip of each operand, over at most kDepth of K.
void multiply_strips(const ParametricUnit& unit, const ParametricKernel& kernel, const Panel& a,
                     const ParametricStrip& left, const Panel& b, const ParametricStrip& right,
                     int64_t k, float* c, int64_t stride) {
  alignas(64) StripSums sums{};
  for (int64_t i = 0; i < a.rows; ++i) std::copy_n(c + i * stride, b.rows, sums[i]);
  for (int64_t i = 0; i < a.rows; i += kRows) {
    for (int64_t j = 0; j < b.rows; j += kLanes64) {
      Sums part;
      for (int r = 0; r < kRows; ++r) part[r] = hn::Load(kF64, sums[i + r] + j);
      kernel.advance({left.data(), right.data(), i, j, nullptr}, k, part);
      for (int r = 0; r < kRows; ++r) hn::Store(part[r], kF64, sums[i + r] + j);
    }
  }
  for (int64_t i = 0; i < a.rows; ++i, c += stride) {
    for (int64_t j = 0; j < b.rows; ++j) {
      const double sum = sums[i][j];
      if (std::isfinite(sum) && (sum != 0 || unit.minus_zero == ParametricUnit::MinusZero::never)) {
        c[j] = static_cast<float>(sum + 0.0);
        continue;
      }
      const auto products = products_of(a.part(i, 1, 0).first, b.part(j, 1, 0).first, k);
      c[j] = std::bit_cast<float>(dot(unit, products, k, std::bit_cast<uint32_t>(c[j])));
    }
  }
}

}  // namespace

void multiply_parametric(const ParametricUnit& unit, const Panel& a, const Panel& b, int64_t k,
                         float* c) {
  constexpr int64_t kStrips = 8;  // of B, unpacked at a time
  thread_local const auto scratch = std::make_unique<std::array<ParametricStrip, kStrips + 1>>();
  auto& strips = *scratch;
  const ParametricKernel kernel(unit);
  for (int64_t column = 0; column < b.rows; column += kStrips * kStrip) {
    for (int64_t begin = 0; begin < k; begin += kDepth) {
      const int64_t length = std::min(kDepth, k - begin);
      for (int64_t i = 0; i < a.rows; i += kStrip) {
        const Panel left = a.part(i, kStrip, begin);
        kernel.unpack(left, length, strips[kStrips]);
        for (int64_t s = 0, j = column; s < kStrips && j < b.rows; ++s, j += kStrip) {
          const Panel right = b.part(j, kStrip, begin);
          if (i == 0) kernel.unpack(right, length, strips[s]);
          multiply_strips(unit, kernel, left, strips[kStrips], right, strips[s], length,
                          c + i * b.rows + j, b.rows);
        }
      }
    }
  }
}

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8check::fast {

HWY_EXPORT(multiply_parametric);

void multiply(const ParametricUnit& unit, const Panel& a, const Panel& b, int64_t k, float* c) {
  HWY_DYNAMIC_DISPATCH(multiply_parametric)(unit, a, b, k, c);
}

}  // namespace fp8check::fast
#endif
