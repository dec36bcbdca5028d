// Any floating-point unit on a pair of strips, in doubles.
#if defined(FP8CHECK_FAST_WIDE_KERNEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8CHECK_FAST_WIDE_KERNEL_INL_H
#undef FP8CHECK_FAST_WIDE_KERNEL_INL_H
#else
#define FP8CHECK_FAST_WIDE_KERNEL_INL_H
#endif

#include <bit>
#include <optional>
#include <type_traits>

#include "fast/steps-inl.h"
#include "gemm/gemm.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {

// Whether take() holds for these parameters. Beyond them, sums in double depend on their order.
inline bool is_usual(const OneWindow& unit) {
  return unit.alignment_bits >= 0 && unit.alignment_bits <= 40 && unit.result_bits >= 0 &&
         unit.result_bits <= 23 && unit.least_exponent >= -900 && unit.least_exponent <= 500;
}
inline bool is_usual(const InterleavedGroups& unit) { return unit.groups == 1 || unit.groups == 2; }
inline bool is_usual(const FlooredHalves& unit) { return unit.products % 2 == 0; }
inline bool is_usual(const ExactStep& unit) { return unit.products >= 2; }

// The code of every NaN that a chain of steps can reach from c, if there is only one.
template <class Family>
std::optional<uint32_t> nan_code(const Family& unit, float c) {
  if constexpr (std::is_same_v<Family, FlooredHalves>) {
    constexpr uint32_t kNanFactor = 0xFFC00A3D;
    const bool other_nan = std::isnan(c) && std::bit_cast<uint32_t>(c) != kNanFactor;
    if (unit.invalid_nan != kNanFactor || other_nan) return std::nullopt;
    return kNanFactor;
  } else {
    return std::is_same_v<Family, InterleavedGroups> ? 0xFFC00000 : 0x7FFFFFFF;
  }
}

// Factors in the order that the steps take them.
struct WideStrip {
  Factors factors[kDepth];
};

template <class Family>
struct WideKernel {
  using Strip = WideStrip;
  static constexpr bool kExact = std::is_same_v<Family, ExactStep>;

  const Unit& unit;
  Family family;

  [[nodiscard]] bool expanded() const { return unit.expansion != Expansion::none; }

  // The K of one step, or of an expansion's two.
  [[nodiscard]] int64_t span() const { return int64_t{family.products} * (expanded() ? 2 : 1); }

  // Where the steps of a span take its factor i.
  [[nodiscard]] int64_t place_of(int64_t i) const {
    return expanded() ? (i >> 1 & 1) * family.products + (i >> 2) * 2 + (i & 1) : i;
  }

  // An expansion widens FP8 to f16 first.
  [[nodiscard]] double least_normal_of(const Panel& strip) const {
    const Dtype stored = strip.first.dtype;
    return pow2(format_of(expanded() && is_fp8(stored) ? Dtype::f16 : stored).min_exponent());
  }

  void unpack(const Panel& strip, int64_t k, Strip& to) const {
    const int64_t depth = round_up(k, span());
    alignas(64) float values[kDepth][kStrip];
    decode_strip(strip, k, depth, values);
    const double least_normal = least_normal_of(strip);
    alignas(64) double scales[kStrip];
    std::fill_n(scales, kStrip, 1.0);
    const int64_t length = span();
    const int64_t products = family.products;
    for (int64_t i = 0, start = 0; i < depth; ++i) {
      if (strip.first.scales != nullptr && i % kMxBlock == 0) {
        for (int64_t row = 0; row < strip.rows; ++row) {
          const int code =
              i < k ? strip.first.scales[row * strip.scale_stride + i / kMxBlock] : 127;
          scales[row] = code == 0xFF ? NAN : pow2(code - 127);
        }
      }
      if (i == start + length) start = i;
      Factors& factors = to.factors[start + place_of(i - start)];
      for (int64_t row = 0; row < kStrip; row += kLanes64) {
        const F64 scale = hn::Load(kF64, scales + row);
        const F64 value = hn::Mul(load_widened(values[i] + row), scale);
        hn::Store(value, kF64, factors.value + row);
        if constexpr (kExact) continue;
        const F64 power = power_of(value);
        const auto counts = hn::And(hn::Gt(power, all(0)), hn::Lt(power, all(INFINITY)));
        hn::Store(hn::IfThenElseZero(counts, hn::Max(power, times(scale, least_normal))), kF64,
                  factors.power + row);
      }
    }
    if constexpr (kExact) {
      for (int64_t i = 0; i < depth; i += products) store_norms(strip.first.dtype, to.factors + i);
    }
  }

  // See take() for ExactStep.
  void store_norms(Dtype dtype, Factors* step) const {
    const int fraction_bits = format_of(dtype).fraction_bits;
    for (int64_t row = 0; row < kStrip; row += kLanes64) {
      F64 squares = all(0);
      F64 least = all(0x1p300);
      for (int k = 0; k < family.products; ++k) {
        const F64 value = hn::Load(kF64, step[k].value + row);
        squares = hn::MulAdd(value, value, squares);
        least =
            hn::Min(least, hn::IfThenElse(hn::Eq(value, all(0)), all(0x1p300), power_of(value)));
      }
      const F64 norm = hn::Sqrt(squares);
      hn::Store(norm, kF64, step[0].power + row);
      hn::Store(hn::Mul(norm, inverse(least, fraction_bits)), kF64, step[1].power + row);
    }
  }

  void multiply(const Panel& a, const Strip& a_strip, const Panel& b, const Strip& b_strip,
                int64_t k, float* c, int64_t stride) const {
    alignas(64) double sums[kStrip][kStrip];
    for (int64_t i = 0; i < round_up(a.rows, kRows); ++i) {
      if (i < a.rows && b.rows == kStrip) {
        std::copy_n(c + i * stride, kStrip, sums[i]);
        continue;
      }
      std::fill_n(sums[i], kStrip, 0.0);
      if (i < a.rows) std::copy_n(c + i * stride, b.rows, sums[i]);
    }
    bool unsure = false;
    for (int64_t start = 0; start < k; start += span()) {
      for (int64_t j = 0; j < b.rows; j += kLanes64) {
        for (int64_t i = 0; i < a.rows; i += kRows) {
          advance({a_strip.factors + start, b_strip.factors + start, i, j, &unsure}, sums + i);
        }
      }
    }
    for (int64_t i = 0; i < a.rows; ++i, c += stride) {
      bool numbers = true;
      for (int64_t j = 0; j < kStrip; j += kLanes64) {
        numbers &= hn::AllFalse(kF64, hn::IsNaN(hn::Load(kF64, sums[i] + j)));
      }
      if (numbers && b.rows == kStrip) {
        for (int64_t j = 0; j < kStrip; ++j) c[j] = static_cast<float>(sums[i][j]);
        continue;
      }
      for (int64_t j = 0; j < b.rows; ++j) {
        if (!std::isnan(sums[i][j])) {
          c[j] = static_cast<float>(sums[i][j]);
        } else if (const auto code = nan_code(family, c[j]); code && !unsure) {
          c[j] = std::bit_cast<float>(*code);
        } else {
          c[j] = scalar_dot(unit, a, b, i, j, k, c[j]);
        }
      }
    }
  }

  // Takes one span.
  HWY_INLINE void advance(Step step, double (*sums)[kStrip]) const {
    constexpr bool kExpands = std::is_same_v<Family, OneWindow>;
    const bool c_last = kExpands && unit.expansion == Expansion::adds_c_last;
    Sums d;
    for (int r = 0; r < kRows; ++r) d[r] = c_last ? all(0) : hn::Load(kF64, sums[r] + step.column);
    for (int steps = kExpands && expanded() ? 2 : 1; steps > 0; --steps) {
      take(family, step, d);
      step.a += family.products;
      step.b += family.products;
    }
    for (int r = 0; r < kRows; ++r) {
      double* c = sums[r] + step.column;
      hn::Store(c_last ? nearest_f32(hn::Add(d[r], hn::Load(kF64, c))) : d[r], kF64, c);
    }
  }
};

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
