// Formats, and conversions between f32 and the 16-bit ones. All round to nearest even.
#pragma once

#include "arch/portable.h"

namespace fp8check::device {

enum class Format : uint8_t {
  e4m3fn,
  e5m2,
  e4m3fnuz,
  e5m2fnuz,
  e8m0,
  int8,
  uint8,
  f16,
  bf16,
  f32,
  int32,
  int64
};

FP8CHECK_ANYWHERE bool is_fnuz(Format format) {
  return format == Format::e4m3fnuz || format == Format::e5m2fnuz;
}
FP8CHECK_ANYWHERE bool is_fp8(Format format) {
  return format == Format::e4m3fn || format == Format::e5m2 || is_fnuz(format);
}
FP8CHECK_ANYWHERE bool is_half(Format format) {
  return format == Format::f16 || format == Format::bf16;
}
FP8CHECK_ANYWHERE bool is_wide_float(Format format) {
  return is_half(format) || format == Format::f32;
}
FP8CHECK_ANYWHERE bool is_index(Format format) {
  return format == Format::int32 || format == Format::int64;
}

FP8CHECK_ANYWHERE int bytes_in(Format format) {
  if (is_fp8(format) || format == Format::e8m0 || format == Format::int8 ||
      format == Format::uint8) {
    return 1;
  }
  if (is_half(format)) return 2;
  return format == Format::int64 ? 8 : 4;
}

FP8CHECK_DEVICE uint16_t to_bf16(float x) {
  const auto bits = read<uint32_t>(&x);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

FP8CHECK_DEVICE float from_bf16(uint16_t code) {
  const uint32_t bits = uint32_t{code} << 16;
  return read<float>(&bits);
}

FP8CHECK_DEVICE uint16_t to_f16(float x) {
#if defined(__CUDACC__)
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
#elif defined(__HIP__)
  asm volatile("" : "+v"(x));  // keeps the conversion from merging with the FMA before it
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
#else
  if (std::isnan(x)) return 0x7FFF;
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::fabs(x) >= 65520) return sign | 0x7C00;
  const int exponent = std::fabs(x) < 0x1p-14F ? -14 : std::ilogb(x);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
  return sign | (((exponent + 14) << 10) + steps);
#endif
}

FP8CHECK_DEVICE float from_f16(uint16_t code) {
#if defined(__CUDACC__)
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
  return x;
#elif defined(__HIP__)
  return static_cast<float>(__builtin_bit_cast(_Float16, code));
#else
  // The same fields in an f32 are worth 2^-112 times as much.
  const uint32_t top = (code & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
  const uint32_t bits = (code & 0x8000U) << 16 | top | (code & 0x7FFFU) << 13;
  return read<float>(&bits) * 0x1p112F;
#endif
}

// In the functions below, the format is f32, bf16 or f16.

FP8CHECK_DEVICE float load_float(Format format, const void* from) {
  if (format == Format::f32) return read<float>(from);
  const auto code = read<uint16_t>(from);
  return format == Format::bf16 ? from_bf16(code) : from_f16(code);
}

FP8CHECK_DEVICE void store_float(Format format, void* to, float x) {
  if (format == Format::f32) {
    copy<4>(to, &x);
  } else {
    const uint16_t code = format == Format::bf16 ? to_bf16(x) : to_f16(x);
    copy<2>(to, &code);
  }
}

FP8CHECK_DEVICE float rounded(Format format, float x) {
  if (format == Format::f32) return x;
  return format == Format::bf16 ? from_bf16(to_bf16(x)) : from_f16(to_f16(x));
}

}  // namespace fp8check::device
