// A wide OneWindow unit on a pair of strips, in lanes of 32 bits. A product of two factors of 16
// bits or fewer is exact in f32, and 16 aligned ones fit an int32. Anything of an unusual size is
// left to the kernel in doubles.
#if defined(FP8CHECK_FAST_FLOAT_KERNEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8CHECK_FAST_FLOAT_KERNEL_INL_H
#undef FP8CHECK_FAST_FLOAT_KERNEL_INL_H
#else
#define FP8CHECK_FAST_FLOAT_KERNEL_INL_H
#endif

#include "fast/wide_kernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {

// Factors in the order that the steps take them, each with the power of its stored exponent.
struct FloatStrip {
  alignas(64) float values[kDepth][kStrip];
  alignas(64) float powers[kDepth][kStrip];
  bool is_usual;
};

struct FloatKernel {
  using Strip = FloatStrip;
  using Fallback = void (*)(const Unit&, const Panel&, const Panel&, int64_t, float*, int64_t);
  using Floats = std::array<F32, kRows>;

  // With factors and sums of these sizes, every result is a normal f32 or zero, and a multiple of
  // 2^-25 times the least top.
  static constexpr float kLeastFactor = 0x1p-45F, kMostFactor = 0x1p45F;
  static constexpr float kLeastTop = 0x1p-95F, kMostSum = 0x1p100F;

  const Unit& unit;
  OneWindow family;
  Fallback fallback;

  static bool takes(const Unit& unit, const Panel& a, const Panel& b) {
    const auto& window = std::get<OneWindow>(unit.family);
    return window.products <= 16 && window.alignment_bits >= 23 && window.alignment_bits <= 25 &&
           window.result_bits == 23 && window.least_exponent <= -95 && a.first.scales == nullptr &&
           b.first.scales == nullptr;
  }

  [[nodiscard]] WideKernel<OneWindow> wide() const { return {unit, family}; }
  [[nodiscard]] int64_t span() const { return wide().span(); }

  static F32 power_of(F32 x) { return hn::And(x, hn::Set(kF32, INFINITY)); }

  // Whether each lane is zero, or from `least` up to `most` in magnitude.
  static bool lies_within(F32 x, float least, float most) {
    const F32 size = hn::Abs(x);
    const auto usual =
        hn::And(hn::Ge(size, hn::Set(kF32, least)), hn::Le(size, hn::Set(kF32, most)));
    return hn::AllTrue(kF32, hn::Or(usual, hn::Eq(size, hn::Zero(kF32))));
  }

  void unpack(const Panel& strip, int64_t k, Strip& to) const {
    const WideKernel<OneWindow> order = wide();
    const int64_t length = order.span();
    const int64_t depth = round_up(k, length);
    alignas(64) float values[kDepth][kStrip];
    decode_strip(strip, k, depth, values);
    const F32 least_normal = hn::Set(kF32, static_cast<float>(order.least_normal_of(strip)));
    bool usual = true;
    for (int64_t start = 0; start < depth; start += length) {
      for (int64_t i = 0; i < length; ++i) {
        const int64_t place = start + order.place_of(i);
        for (int64_t row = 0; row < kStrip; row += kLanes32) {
          const F32 value = hn::Load(kF32, values[start + i] + row);
          usual &= lies_within(value, kLeastFactor, kMostFactor);
          hn::Store(value, kF32, to.values[place] + row);
          hn::Store(hn::IfThenZeroElse(hn::Eq(value, hn::Zero(kF32)),
                                       hn::Max(power_of(value), least_normal)),
                    kF32, to.powers[place] + row);
        }
      }
    }
    to.is_usual = usual;
  }

  // One step from `k` on, for kRows rows from i on and a vector of columns from j on. The sign bit
  // of `overflows` is set where the sum does not fit.
  HWY_INLINE void step(const Strip& a, const Strip& b, int64_t k, int64_t i, int64_t j, Floats& c,
                       I32& overflows) const {
    Floats top, scale;
    std::array<I32, kRows> sums;
    for (int r = 0; r < kRows; ++r) top[r] = hn::Max(power_of(c[r]), hn::Set(kF32, kLeastTop));
    for (int64_t at = k; at < k + family.products; ++at) {
      const F32 power = hn::Load(kF32, b.powers[at] + j);
      for (int r = 0; r < kRows; ++r) {
        top[r] = hn::Max(top[r], hn::Mul(power, hn::Set(kF32, a.powers[at][i + r])));
      }
    }
    const I32 bits = words_of(family.alignment_bits << 23);
    for (int r = 0; r < kRows; ++r) {
      top[r] =
          hn::BitCast(kF32, hn::Sub(hn::BitCast(kI32, top[r]), bits));  // the window's last bit
      scale[r] = hn::BitCast(kF32, hn::Sub(words_of(254 << 23), hn::BitCast(kI32, top[r])));
      sums[r] = hn::Zero(kI32);
    }
    for (int64_t at = k; at < k + family.products; ++at) {
      const F32 value = hn::Load(kF32, b.values[at] + j);
      for (int r = 0; r < kRows; ++r) {
        const F32 product = hn::Mul(value, hn::Set(kF32, a.values[at][i + r]));
        sums[r] = hn::Add(sums[r], truncated(hn::Mul(product, scale[r])));
      }
    }
    for (int r = 0; r < kRows; ++r) {
      const I32 own = truncated(hn::Mul(c[r], scale[r]));
      const I32 sum = hn::Add(sums[r], own);
      const I32 size = hn::Abs(sum);
      // With its 25th bit cleared, a number rounds to nearest as it would toward zero. `first` has
      // the same leading bit, and cannot round up past it.
      const I32 first =
          hn::BitCast(kI32, hn::ConvertTo(kF32, hn::AndNot(hn::ShiftRight<1>(size), size)));
      const F32 half = hn::Mul(power_of(hn::BitCast(kF32, first)), hn::Set(kF32, 0x1p-24F));
      const F32 cut = hn::ConvertTo(kF32, hn::AndNot(truncated(half), size));
      const I32 wrapped = hn::And(hn::Xor(sums[r], sum), hn::Xor(own, sum));
      overflows = hn::Or(overflows, hn::Or(wrapped, size));
      c[r] = hn::Mul(hn::CopySignToAbs(cut, hn::BitCast(kF32, sum)), top[r]);
    }
  }

  void multiply(const Panel& a, const Strip& a_strip, const Panel& b, const Strip& b_strip,
                int64_t k, float* c, int64_t stride) const {
    alignas(64) float sums[kStrip][kStrip];
    bool usual = a_strip.is_usual && b_strip.is_usual;
    for (int64_t i = 0; i < round_up(a.rows, kRows); ++i) {
      std::fill_n(sums[i], kStrip, 0.0F);
      if (i < a.rows) copy_row(c + i * stride, b.rows, sums[i]);
      for (int64_t j = 0; j < kStrip; j += kLanes32) {
        usual &= lies_within(hn::Load(kF32, sums[i] + j), kLeastTop, kMostSum);
      }
    }
    I32 overflows = hn::Zero(kI32);
    const bool c_last = unit.expansion == Expansion::adds_c_last;
    // Neighbouring steps of one chain wait for each other, so other rows come between them.
    for (int64_t start = 0, length = span(); start < k && usual; start += length) {
      for (int64_t j = 0; j < b.rows; j += kLanes32) {
        for (int64_t i = 0; i < a.rows; i += kRows) {
          Floats d;
          for (int r = 0; r < kRows; ++r)
            d[r] = c_last ? hn::Zero(kF32) : hn::Load(kF32, sums[i + r] + j);
          for (int64_t at = start; at < start + length; at += family.products) {
            step(a_strip, b_strip, at, i, j, d, overflows);
          }
          for (int r = 0; r < kRows; ++r) {
            float* to = sums[i + r] + j;
            hn::Store(c_last ? hn::Add(d[r], hn::Load(kF32, to)) : d[r], kF32, to);
          }
        }
      }
    }
    if (!usual || !hn::AllFalse(kI32, hn::Lt(overflows, hn::Zero(kI32)))) {
      return fallback(unit, a, b, k, c, stride);
    }
    for (int64_t i = 0; i < a.rows; ++i) copy_row(sums[i], b.rows, c + i * stride);
  }

  static void copy_row(const float* from, int64_t count, float* to) {
    count == kStrip ? std::memcpy(to, from, kStrip * sizeof(float))
                    : std::memcpy(to, from, count * sizeof(float));
  }
};

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
