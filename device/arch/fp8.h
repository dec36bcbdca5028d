// Conversions between f32 and FP8: by the GPU's instruction where it has one for the format, and
// otherwise in integer arithmetic. All round to nearest even.
#pragma once

#include "arch/convert.h"

namespace fp8check::device {

struct Fp8 {
  int fraction_bits, bias;
  uint32_t largest_code;
  bool fnuz, has_inf;

  FP8CHECK_ANYWHERE explicit Fp8(Format format)
      : fraction_bits(format == Format::e4m3fn || format == Format::e4m3fnuz ? 3 : 2),
        fnuz(is_fnuz(format)),
        has_inf(format == Format::e5m2) {
    bias = (fraction_bits == 3 ? 7 : 15) + (fnuz ? 1 : 0);
    largest_code = fnuz ? 0x7F : has_inf ? 0x7B : 0x7E;
  }
};

FP8CHECK_DEVICE float float_with_bits(uint32_t bits) { return read<float>(&bits); }

FP8CHECK_DEVICE float from_fp8(Format format, uint8_t code) {
  const Fp8 fp8(format);
  const uint32_t sign = (code & 0x80U) << 24;
  const uint32_t magnitude = code & 0x7FU;
  if (fp8.has_inf && magnitude == 0x7C) return float_with_bits(sign | 0x7F800000);
  if (magnitude > fp8.largest_code || (fp8.fnuz && code == 0x80)) {
    return float_with_bits(sign | 0x7FC00000);
  }
  // The same fields in an f32 are worth 2^(bias - 127) times as much.
  return float_with_bits(sign | magnitude << (23 - fp8.fraction_bits)) *
         float_with_bits(static_cast<uint32_t>(254 - fp8.bias) << 23);
}

FP8CHECK_DEVICE uint8_t to_fp8_in_software(Format format, float x, bool saturate) {
  const Fp8 fp8(format);
  const auto bits = read<uint32_t>(&x);
  const uint32_t sign = bits >> 24 & 0x80;
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return fp8.fnuz ? 0x80 : sign | 0x7F;
  const int field = static_cast<int>(magnitude >> 23) - 127 + fp8.bias;
  const int dropped = 23 - fp8.fraction_bits + (field < 1 ? 1 - field : 0);
  uint32_t code = 0;
  if (dropped <= 24) {
    const uint32_t significand = (magnitude & 0x7FFFFF) | 0x800000;
    code = (significand + (1U << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    if (field > 1) code += static_cast<uint32_t>(field - 1) << fp8.fraction_bits;
  }
  // The code after the largest is Inf or NaN, in every format.
  if (code > fp8.largest_code) code = fp8.largest_code + (saturate ? 0 : 1);
  return fp8.fnuz && code == 0 ? 0 : sign | code;
}

FP8CHECK_DEVICE uint8_t to_fp8(Format format, float x, bool saturate) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t pair;
  if (saturate && format == Format::e4m3fn) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(x));
    return static_cast<uint8_t>(pair);
  }
  if (saturate && format == Format::e5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(x));
    return static_cast<uint8_t>(pair);
  }
#elif defined(__HIP_DEVICE_COMPILE__)
#if defined(__gfx942__)
  constexpr bool kFnuz = true;
#else
  constexpr bool kFnuz = false;
#endif
  if (const Fp8 fp8(format); fp8.fnuz == kFnuz) {
    const float largest = from_fp8(format, fp8.largest_code);
    if (saturate && fabsf(x) > largest) x = x < 0 ? -largest : largest;
    return static_cast<uint8_t>(fp8.fraction_bits == 3
                                    ? __builtin_amdgcn_cvt_pk_fp8_f32(x, 0.0F, 0, false)
                                    : __builtin_amdgcn_cvt_pk_bf8_f32(x, 0.0F, 0, false));
  }
#endif
  return to_fp8_in_software(format, x, saturate);
}

}  // namespace fp8check::device
