// FP8 in a window of at most 13 bits, in 16-bit lanes. With significands of 3 fraction bits, a
// product that lies d exponents below the window's top is cut to
//   (a * b << 7) >> d  =  high half of (a * b << 8) * 2^(15 - d).
// AVX-512 shifts each lane by its own count. Elsewhere a byte shuffle makes 2^(15 - d): it looks up
// 7 - d for the high byte and 15 - d for the low one, and gives zero for a negative index.
#if defined(FP8CHECK_FAST_NARROW_KERNEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8CHECK_FAST_NARROW_KERNEL_INL_H
#undef FP8CHECK_FAST_NARROW_KERNEL_INL_H
#else
#define FP8CHECK_FAST_NARROW_KERNEL_INL_H
#endif

#include "fast/unpack-inl.h"
#include "gemm/gemm.h"

#undef FP8CHECK_NARROW_KERNEL
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
#define FP8CHECK_NARROW_KERNEL

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {

constexpr hn::Repartition<int8_t, decltype(kI32)> kI8;
constexpr hn::Repartition<uint16_t, decltype(kI32)> kU16;

HWY_INLINE I32 bytes_of(int x) { return hn::BitCast(kI32, hn::Set(kI8, static_cast<int8_t>(x))); }
HWY_INLINE I32 add_bytes(I32 x, I32 y) {
  return hn::BitCast(kI32, hn::Add(hn::BitCast(kI8, x), hn::BitCast(kI8, y)));
}
HWY_INLINE I32 max_bytes(I32 x, I32 y) {
  return hn::BitCast(kI32, hn::Max(hn::BitCast(kI8, x), hn::BitCast(kI8, y)));
}
// All ones in each byte where x > y.
HWY_INLINE I32 greater_bytes(I32 x, I32 y) {
  return hn::BitCast(kI32, hn::VecFromMask(kI8, hn::Gt(hn::BitCast(kI8, x), hn::BitCast(kI8, y))));
}

// The cut, with d = top - a_exponent - b_exponent. The other two functions prepare its arguments.
#if HWY_TARGET <= HWY_AVX3
HWY_INLINE I32 exponent_pair(I32 low_bytes) { return low_bytes; }
HWY_INLINE I32 window_pair(I32 top) {
  const I32 count = hn::Add(top, words_of(1));
  return hn::Or(count, hn::ShiftLeft<16>(count));
}
HWY_INLINE I32 cut_products(I32 products, I32 a_exponent, I32 b_exponent, I32 window) {
  const auto count = _mm512_sub_epi16(_mm512_sub_epi16(window.raw, b_exponent.raw), a_exponent.raw);
  return I32{_mm512_srlv_epi16(products.raw, count)};
}
#else
HWY_INLINE I32 exponent_pair(I32 low_bytes) {
  return hn::Or(low_bytes, hn::ShiftLeft<8>(low_bytes));
}
HWY_INLINE I32 window_pair(I32 top) {
  alignas(16) static constexpr int8_t kLowByte[16] = {0, 0, 0, 0, 4,  4,  4,  4,
                                                      8, 8, 8, 8, 12, 12, 12, 12};
  const I32 tops = hn::TableLookupBytes(top, hn::BitCast(kI32, hn::LoadDup128(kI8, kLowByte)));
  return hn::BitCast(kI32, hn::Sub(hn::BitCast(kI8, words_of(0x070F070F)), hn::BitCast(kI8, tops)));
}
HWY_INLINE I32 cut_products(I32 products, I32 a_exponent, I32 b_exponent, I32 window) {
  alignas(16) static constexpr int8_t kBits[16] = {1, 2, 4, 8, 16, 32, 64, -128};
  const I32 index = add_bytes(add_bytes(b_exponent, a_exponent), window);
  const auto power = hn::TableLookupBytesOr0(hn::LoadDup128(kI8, kBits), hn::BitCast(kI8, index));
  return hn::BitCast(kI32, hn::MulHigh(hn::BitCast(kU16, products), hn::BitCast(kU16, power)));
}
#endif

struct NarrowKernel {
  // Two k of a strip, 16 bits each.
  struct Pair {
    alignas(64) Words exponent;  // by exponent_pair()
    Words significand;           // times 16
    Words sign;                  // 1 or -1
  };
  struct Strip {
    Pair pairs[kDepth / 2];
    Words exponents[kDepth / 4];  // biased, a byte each
    bool finite;
  };

  // One step from k = start, for kBand rows from i and a vector of columns from j.
  struct Band {
    const Strip &a, &b;
    int64_t start, i, j;
  };
  // Where a step's window lies, for each element of a pair of strips.
  struct Windows {
    alignas(64) Words offset[kStrip];  // by window_pair()
    float quantum[kStrip][kStrip];
    Words c[kStrip];  // in quanta
  };

  // Of a zero factor. The product's exponent is then under -52, and so under that of any c.
  static constexpr int kZeroExponent = -62;
  static constexpr float kLeastC = 0x1p-50F;
  static constexpr float kLargestC = 0x1p100F;
  static constexpr int kBand = 4;  // rows of A at a time

  const Unit& unit;
  OneWindow family;
  // Takes the strips that hold NaN or Inf, or whose c is out of range.
  void (*otherwise)(const Unit&, const Panel&, const Panel&, int64_t, float*, int64_t);

  static bool takes(const Unit& unit, const Panel& a, const Panel& b) {
    const auto* window = std::get_if<OneWindow>(&unit.family);
    return window != nullptr && window->alignment_bits <= 13 && window->products % 4 == 0 &&
           window->least_exponent <= 100 && unit.expansion == Expansion::none &&
           is_fp8(a.first.dtype) && is_fp8(b.first.dtype) && a.first.scales == nullptr &&
           b.first.scales == nullptr;
  }

  [[nodiscard]] int64_t span() const { return family.products; }

  void unpack(const Panel& strip, int64_t k, Strip& to) const {
    const Format format = format_of(strip.first.dtype);
    const int64_t count = round_up(k, span()) / 4;
    transpose(strip, k, count, to.exponents);
    const int fraction_bits = format.fraction_bits;
    const I32 largest = bytes_of(static_cast<int>(format.largest_code));
    const I32 fnuz = bytes_of(format.specials == Specials::fnuz ? 0x80 : 0);
    I32 special = hn::Zero(kI32);
    for (int64_t w = 0; w < count; ++w) {
      for (int64_t row = 0; row < kStrip; row += kLanes32) {
        const I32 code = hn::Load(kI32, to.exponents[w] + row);
        const I32 magnitude = hn::And(code, bytes_of(0x7F));
        const I32 nonzero = greater_bytes(magnitude, hn::Zero(kI32));
        special = hn::OrAnd(hn::Or(special, greater_bytes(magnitude, largest)),
                            hn::AndNot(nonzero, code), fnuz);
        const I32 field =
            hn::And(hn::ShiftRightSame(magnitude, fraction_bits), bytes_of(0x7F >> fraction_bits));
        const I32 exponent = max_bytes(field, bytes_of(1));
        // No byte borrows from its neighbour or spills into it.
        const I32 significand = hn::ShiftLeftSame(
            hn::Sub(magnitude, hn::ShiftLeftSame(hn::Sub(exponent, bytes_of(1)), fraction_bits)),
            7 - fraction_bits);
        hn::Store(hn::IfVecThenElse(nonzero, exponent, bytes_of(kZeroExponent)), kI32,
                  to.exponents[w] + row);
        store_pair(exponent, significand, hn::ShiftLeft<8>(code), row, to.pairs[2 * w]);
        store_pair(hn::ShiftRight<8>(exponent), hn::ShiftRight<8>(significand), code, row,
                   to.pairs[2 * w + 1]);
      }
    }
    to.finite = hn::AllTrue(kI32, hn::Eq(special, hn::Zero(kI32)));
  }

  // From the low byte of each 16 bits, and the top bit for the sign.
  static HWY_INLINE void store_pair(I32 exponent, I32 significand, I32 sign, int64_t row,
                                    Pair& to) {
    const hn::RebindToSigned<decltype(kU16)> i16;
    hn::Store(exponent_pair(hn::And(exponent, words_of(0x00FF00FF))), kI32, to.exponent + row);
    hn::Store(hn::And(significand, words_of(0x00FF00FF)), kI32, to.significand + row);
    const I32 negative = hn::BitCast(kI32, hn::ShiftRight<15>(hn::BitCast(i16, sign)));
    hn::Store(hn::Or(negative, words_of(0x00010001)), kI32, to.sign + row);
  }

  void multiply(const Panel& a, const Strip& a_strip, const Panel& b, const Strip& b_strip,
                int64_t k, float* c, int64_t stride) const {
    alignas(64) float sums[kStrip][kStrip];
    bool usual = a_strip.finite && b_strip.finite;
    if (a.rows < kStrip || b.rows < kStrip) std::memset(sums, 0, sizeof(sums));
    for (int64_t i = 0; i < a.rows; ++i) {
      copy_row(c + i * stride, b.rows, sums[i]);
      for (int64_t j = 0; j < kStrip; j += kLanes32) {
        const F32 x = hn::Abs(hn::Load(kF32, sums[i] + j));
        usual &= hn::AllTrue(
            kF32, hn::Or(hn::Eq(x, hn::Zero(kF32)), hn::And(hn::Ge(x, hn::Set(kF32, kLeastC)),
                                                            hn::Le(x, hn::Set(kF32, kLargestC)))));
      }
    }
    if (!usual) return otherwise(unit, a, b, k, c, stride);

    const OneWindow window = family;  // a copy that no store can alias
    const bool fused = has_fused_pairs();
    const int bias = format_of(a.first.dtype).bias + format_of(b.first.dtype).bias;
    for (int64_t start = 0; start < k; start += span()) {
      // Two passes, so that the second never waits for the first one's long chains.
      Windows windows;
      for (int64_t j = 0; j < b.rows; j += kLanes32) {
        for (int64_t i = 0; i < a.rows; i += kBand) {
          place(window, bias, {a_strip, b_strip, start, i, j}, sums, windows);
        }
      }
      for (int64_t j = 0; j < b.rows; j += kLanes32) {
        for (int64_t i = 0; i < a.rows; i += kBand) {
          const Band band{a_strip, b_strip, start, i, j};
          fused ? take<true>(window, band, windows, sums)
                : take<false>(window, band, windows, sums);
        }
      }
    }
    for (int64_t i = 0; i < a.rows; ++i) copy_row(sums[i], b.rows, c + i * stride);
  }

  static HWY_INLINE void copy_row(const float* from, int64_t count, float* to) {
    if (count == kStrip) {
      for (int64_t j = 0; j < kStrip; j += kLanes32)
        hn::StoreU(hn::LoadU(kF32, from + j), kF32, to + j);
    } else {
      std::copy_n(from, count, to);
    }
  }

  static HWY_INLINE void place(const OneWindow& window, int bias, const Band& band,
                               const float (*c)[kStrip], Windows& to) {
    const auto& [a, b, start, i, j] = band;
    const int bits = window.alignment_bits;
    I32 tops[kBand];
    for (I32& x : tops) x = bytes_of(2 * kZeroExponent);
    const int32_t* left = a.exponents[start / 4] + i;
    const int32_t* right = b.exponents[start / 4] + j;
    HWY_UNROLL(4)
    for (int64_t w = 0; w < window.products / 4; ++w) {
      const I32 exponents = hn::Load(kI32, right + w * kStrip);
      for (int r = 0; r < kBand; ++r) {
        tops[r] = max_bytes(tops[r], add_bytes(exponents, words_of(left[w * kStrip + r])));
      }
    }

    for (int r = 0; r < kBand; ++r) {
      I32 most = max_bytes(tops[r], hn::ShiftLeft<16>(tops[r]));
      most = hn::ShiftRight<24>(max_bytes(most, hn::ShiftLeft<8>(most)));
      const F32 old = hn::Load(kF32, c[i + r] + j);
      // Biased as in f32.
      const I32 top = hn::Max(hn::Add(most, words_of(127 - bias)),
                              hn::Max(hn::ShiftRight<23>(hn::BitCast(kI32, hn::Abs(old))),
                                      words_of(std::max(window.least_exponent, -100) + 127)));
      hn::Store(power_of_field(hn::Sub(top, words_of(bits))), kF32, to.quantum[i + r] + j);
      hn::Store(truncated(hn::Mul(old, power_of_field(hn::Sub(words_of(254 + bits), top)))), kI32,
                to.c[i + r] + j);
      // No product reaches a window at 100. One below 0 holds no product.
      const I32 held = hn::Min(hn::Sub(top, words_of(127 - bias + bits - 13)), words_of(100));
      hn::Store(window_pair(held), kI32, to.offset[i + r] + j);
    }
  }

  template <bool kFused>
  static HWY_INLINE void take(const OneWindow& window, const Band& band, const Windows& windows,
                              float (*c)[kStrip]) {
    const auto& [a, b, start, i, j] = band;
    I32 offset[kBand];
    I32 sum[kBand];
    for (int r = 0; r < kBand; ++r) {
      offset[r] = hn::Load(kI32, windows.offset[i + r] + j);
      sum[r] = hn::Load(kI32, windows.c[i + r] + j);
    }

    HWY_UNROLL(2)
    for (int64_t p = 0; p < window.products / 2; ++p) {
      const Pair& left = a.pairs[start / 2 + p];
      const Pair& right = b.pairs[start / 2 + p];
      const I32 exponent = hn::Load(kI32, right.exponent + j);
      const auto significand = hn::BitCast(kU16, hn::Load(kI32, right.significand + j));
      const I32 flip = hn::Xor(hn::Load(kI32, right.sign + j), words_of(0x00010001));
      for (int r = 0; r < kBand; ++r) {
        const auto product =
            hn::Mul(significand, hn::BitCast(kU16, words_of((left.significand + i)[r])));
        const I32 cut = cut_products(hn::BitCast(kI32, product), words_of((left.exponent + i)[r]),
                                     exponent, offset[r]);
        const I32 signs = hn::Xor(flip, words_of((left.sign + i)[r]));
        sum[r] = kFused ? fused_pair_products(cut, signs, sum[r])
                        : hn::Add(sum[r], pair_products(cut, signs));
      }
    }

    const F32 kept = hn::BitCast(kF32, words_of(-(1 << (23 - window.result_bits))));
    for (int r = 0; r < kBand; ++r) {
      const F32 quantum = hn::Load(kF32, windows.quantum[i + r] + j);
      hn::Store(hn::Mul(hn::And(hn::ConvertTo(kF32, sum[r]), kept), quantum), kF32, c[i + r] + j);
    }
  }

  static HWY_INLINE F32 power_of_field(I32 field) {
    return hn::BitCast(kF32, hn::ShiftLeft<23>(field));
  }
};

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
