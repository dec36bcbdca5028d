// Codes to lanes: a strip of rows is transposed, so that a vector holds one k of many rows.
#if defined(FP8CHECK_FAST_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8CHECK_FAST_UNPACK_INL_H
#undef FP8CHECK_FAST_UNPACK_INL_H
#else
#define FP8CHECK_FAST_UNPACK_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

#include "fast/multiply.h"
#include "fast/simd.h"
#include "numerics/format_traits.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kStrip> kF32;
constexpr hn::CappedTag<int32_t, kStrip> kI32;
constexpr hn::CappedTag<double, kStrip / 2> kF64;
constexpr hn::CappedTag<int64_t, kStrip / 2> kI64;
constexpr int64_t kLanes32 = hn::MaxLanes(kF32);
constexpr int64_t kLanes64 = hn::MaxLanes(kF64);
using F32 = hn::Vec<decltype(kF32)>;
using I32 = hn::Vec<decltype(kI32)>;
using F64 = hn::Vec<decltype(kF64)>;

HWY_INLINE F64 load_widened(const float* from) {
  return hn::PromoteTo(kF64, hn::LoadU(hn::Rebind<float, decltype(kF64)>(), from));
}

HWY_INLINE F64 load_widened(const int32_t* from) {
  return hn::PromoteTo(kF64, hn::LoadU(hn::Rebind<int32_t, decltype(kF64)>(), from));
}

HWY_INLINE F64 all(double x) { return hn::Set(kF64, x); }
HWY_INLINE F64 times(F64 x, double y) { return hn::Mul(x, all(y)); }
HWY_INLINE I32 words_of(int32_t x) { return hn::Set(kI32, x); }

// Highway has no pmaddwd without a second sum, and guards its conversion against overflow.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
HWY_INLINE I32 pair_products(I32 x, I32 y) { return I32{_mm512_madd_epi16(x.raw, y.raw)}; }
HWY_INLINE I32 truncated(F32 x) { return I32{_mm512_maskz_cvttps_epi32(0xFFFF, x.raw)}; }
#elif HWY_TARGET == HWY_AVX2
HWY_INLINE I32 pair_products(I32 x, I32 y) { return I32{_mm256_madd_epi16(x.raw, y.raw)}; }
HWY_INLINE I32 truncated(F32 x) { return I32{_mm256_cvttps_epi32(x.raw)}; }
#elif HWY_TARGET == HWY_SSE4
HWY_INLINE I32 pair_products(I32 x, I32 y) { return I32{_mm_madd_epi16(x.raw, y.raw)}; }
HWY_INLINE I32 truncated(F32 x) { return I32{_mm_cvttps_epi32(x.raw)}; }
#else
HWY_INLINE I32 pair_products(I32 x, I32 y) {
  const auto low = [](I32 z) { return hn::ShiftRight<16>(hn::ShiftLeft<16>(z)); };
  return hn::Add(hn::Mul(low(x), low(y)), hn::Mul(hn::ShiftRight<16>(x), hn::ShiftRight<16>(y)));
}
HWY_INLINE I32 truncated(F32 x) { return hn::ConvertTo(kI32, x); }
#endif

// Highway's AVX-512 target lacks this instruction, and a compiler takes its intrinsic only in a
// function that is compiled for it throughout.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
inline bool has_fused_pairs() { return __builtin_cpu_supports("avx512vnni") != 0; }
HWY_INLINE I32 fused_pair_products(I32 x, I32 y, I32 sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(y.raw));
  return sum;
}
#else
inline bool has_fused_pairs() { return false; }
HWY_INLINE I32 fused_pair_products(I32 x, I32 y, I32 sum) {
  return hn::Add(sum, pair_products(x, y));
}
#endif

// Four bytes of each row of a strip.
using Words = int32_t[kStrip];

// The first `bytes` of each row, then zeros up to `count` words. Code 0 is zero in every format.
inline void transpose(const Panel& strip, int64_t bytes, int64_t count, Words* HWY_RESTRICT words) {
  if (strip.rows < kStrip || bytes < 4 * count) std::memset(words, 0, count * sizeof(Words));
  const int64_t stride = strip.stride;
  // The next K of these rows comes soon, and the CPU cannot follow so many rows by itself.
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t at = bytes; at < 2 * bytes; at += 64) {
      __builtin_prefetch(strip.first.codes + row * stride + at, 0, 2);
    }
  }
  int64_t done = 0;
#if HWY_TARGET != HWY_SCALAR
  if (strip.rows % 4 == 0) {
    const hn::Full128<uint8_t> u8;
    const hn::Full128<int32_t> i32;
    const hn::Full128<int64_t> i64;
    done = bytes / 16 * 4;
    for (int64_t row = 0; row < strip.rows; row += 4) {
      const auto* from = reinterpret_cast<const uint8_t*>(strip.first.codes + row * stride);
      for (int64_t w = 0; w < done; w += 4, from += 16) {
        const auto r0 = hn::BitCast(i32, hn::LoadU(u8, from));
        const auto r1 = hn::BitCast(i32, hn::LoadU(u8, from + stride));
        const auto r2 = hn::BitCast(i32, hn::LoadU(u8, from + 2 * stride));
        const auto r3 = hn::BitCast(i32, hn::LoadU(u8, from + 3 * stride));
        const auto low01 = hn::BitCast(i64, hn::InterleaveLower(i32, r0, r1));
        const auto low23 = hn::BitCast(i64, hn::InterleaveLower(i32, r2, r3));
        const auto high01 = hn::BitCast(i64, hn::InterleaveUpper(i32, r0, r1));
        const auto high23 = hn::BitCast(i64, hn::InterleaveUpper(i32, r2, r3));
        hn::Store(hn::BitCast(i32, hn::InterleaveLower(i64, low01, low23)), i32, words[w] + row);
        hn::Store(hn::BitCast(i32, hn::InterleaveUpper(i64, low01, low23)), i32,
                  words[w + 1] + row);
        hn::Store(hn::BitCast(i32, hn::InterleaveLower(i64, high01, high23)), i32,
                  words[w + 2] + row);
        hn::Store(hn::BitCast(i32, hn::InterleaveUpper(i64, high01, high23)), i32,
                  words[w + 3] + row);
      }
    }
  }
#endif
  if (4 * done == bytes) return;
  for (int64_t row = 0; row < strip.rows; ++row) {
    const std::byte* from = strip.first.codes + row * stride;
    for (int64_t w = done; w < bytes / 4; ++w) std::memcpy(&words[w][row], from + 4 * w, 4);
    if (bytes % 4 != 0) std::memcpy(&words[bytes / 4][row], from + bytes / 4 * 4, bytes % 4);
  }
}

// Whether floating-point units take this format.
inline bool is_operand(Dtype dtype) { return is_fp8(dtype) || is_half(dtype); }

// The values of a strip's first k codes, without its scales, then zeros up to `depth`.
inline void decode_strip(const Panel& strip, int64_t k, int64_t depth,
                         float (*HWY_RESTRICT values)[kStrip]) {
  const Format format = format_of(strip.first.dtype);
  const int64_t per_word = 4 / format.bytes();
  const int64_t count = (depth + per_word - 1) / per_word;
  alignas(64) Words words[kDepth / 2];
  transpose(strip, k * format.bytes(), count, words);

  const int unused = 32 - format.bits;
  const auto sign_bit = static_cast<int32_t>(format.sign_bit());
  const I32 magnitude_bits = hn::Set(kI32, sign_bit - 1);
  const I32 least_normal = hn::Set(kI32, 1 << format.fraction_bits);
  const I32 largest = hn::Set(kI32, static_cast<int32_t>(format.largest_code));
  const I32 fnuz_nan = hn::Set(kI32, format.specials == Specials::fnuz ? -sign_bit : INT32_MIN);
  const I32 rebias = hn::Set(kI32, (127 - format.bias) << 23);
  const F32 least =
      hn::Set(kF32, static_cast<float>(pow2(format.min_exponent() - format.fraction_bits)));
  for (int64_t i = 0; i < per_word; ++i) {
    const auto above = static_cast<int>(unused - i * 8 * format.bytes());
    for (int64_t w = 0; w < count; ++w) {
      for (int64_t row = 0; row < kStrip; row += kLanes32) {
        const I32 code =
            hn::ShiftRightSame(hn::ShiftLeftSame(hn::Load(kI32, words[w] + row), above), unused);
        float* to = values[w * per_word + i] + row;
        if (format.is_integer()) {
          hn::Store(hn::ConvertTo(kF32, code), kF32, to);
          continue;
        }
        const I32 magnitude = hn::And(code, magnitude_bits);
        I32 bits = hn::IfThenElse(
            hn::Lt(magnitude, least_normal),
            hn::BitCast(kI32, hn::Mul(hn::ConvertTo(kF32, magnitude), least)),
            hn::Add(hn::ShiftLeftSame(magnitude, 23 - format.fraction_bits), rebias));
        bits = hn::IfThenElse(hn::Gt(magnitude, largest), hn::Or(bits, hn::Set(kI32, 0x7F800000)),
                              bits);
        bits = hn::IfThenElse(hn::Eq(code, fnuz_nan), hn::Set(kI32, 0x7FC00000), bits);
        hn::Store(hn::BitCast(kF32, hn::OrAnd(bits, code, hn::Set(kI32, INT32_MIN))), kF32, to);
      }
    }
  }
}

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
