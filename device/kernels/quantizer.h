// A quantizer recipe, as kernels follow it. Every division is IEEE.
#pragma once

#include "arch/fp8.h"
#include "kernels/scale_layout.h"

namespace fp8check::device {

struct Quantizer {
  // The steps that a recipe takes. With none, s = amax / F and each code is x / s, clamped.
  enum Step : uint32_t {
    range_224 = 1U << 0,      // for e4m3fnuz
    times_inverse = 1U << 1,  // s = amax * (1/F)
    from_factor = 1U << 2,    // s = 1 / (F/amax), guarded
    narrow_scale = 1U << 3,   // s is rounded to x's format
    by_exponent = 1U << 4,    // s = 2^(exponent of amax + carry - exponent of F)
    round_up = 1U << 5,       // s goes up to a power of two
    by_log = 1U << 6,         // ... through an f32 log2
    no_infinite_s = 1U << 7,  // ... and no further than 2^127
    by_reciprocal = 1U << 8,  // x * (1/s)
    by_factor = 1U << 9,      // x * (F/amax)
    zero_s_is_1 = 1U << 10,
    zero_s_zeroes = 1U << 11,
    zero_s_keeps_x = 1U << 12,
    normal_divisor = 1U << 13,  // x / s, with s rebuilt from its byte and at least 2^-126
    nan_spreads = 1U << 14,
    nan_to_high = 1U << 15,
    nan_to_low = 1U << 16,
    nan_to_zero = 1U << 17,
    inf_to_nan = 1U << 18,
    inf_to_end = 1U << 19,
    no_clamp = 1U << 20,     // codes saturate at the format's largest, and not at F
    plain_factor = 1U << 21  // s = 1 / (F/amax), unguarded
  };
  // What is added to amax's bits before its exponent is taken; for rounding to even, half a code.
  static constexpr uint32_t kHalfCode = 1;

  uint32_t steps = 0;
  float least_amax = 0, least_scale = 0;
  uint32_t carry = 0;
  float range = 0;  // F, if it is not the format's
  float most_amax = INFINITY;
  Format in = Format::f32, out = Format::e4m3fn;

  // A stored scale, and how to apply it.
  struct Scale {
    float stored, operand;
    bool divides;

    [[nodiscard]] FP8CHECK_DEVICE float apply(float x) const {
      return divides ? x / operand : x * operand;
    }
  };

  // Takes a magnitude into a running maximum, which starts at 0.
  [[nodiscard]] FP8CHECK_DEVICE float larger(float amax, float magnitude) const {
    return magnitude > amax || (has(nan_spreads) && is_nan(magnitude)) ? magnitude : amax;
  }

  [[nodiscard]] FP8CHECK_DEVICE Scale given(float s) const {
    return has(by_reciprocal | by_factor) ? Scale{s, 1 / s, false} : Scale{s, s, true};
  }

  [[nodiscard]] FP8CHECK_DEVICE Scale scale_for(float amax) const {
    if (amax > most_amax) amax = most_amax;
    if (amax < least_amax) amax = least_amax;
    const float top = top_code();
    if (has(from_factor)) return invert(amax, top);
    float s = has(times_inverse) ? amax * (1 / top) : amax / top;
    if (has(plain_factor)) s = 1 / (top / amax);
    if (s < least_scale) s = least_scale;
    if (has(narrow_scale)) s = rounded(in, s);
    if (has(by_exponent | round_up) && !is_nan(amax)) {
      const int byte = has(round_up) ? byte_above(s) : byte_from_exponent(amax, top);
      s = byte == 255 ? INFINITY : from_e8m0(static_cast<uint8_t>(byte));
      if (has(by_exponent) && s < least_scale)
        s = from_e8m0(static_cast<uint8_t>(byte_above(least_scale)));
    }
    if (has(by_factor)) return {s, top / amax, false};
    const bool is_zero = has(by_exponent | round_up) ? s < 0x1p-126F : s == 0;
    if (has(zero_s_is_1) && is_zero) return given(1);
    if (has(zero_s_zeroes) && is_zero) return {s, 0, false};
    if (has(zero_s_keeps_x) && is_zero) return {s, 1, false};
    if (has(normal_divisor)) return {s, is_nan(s) ? INFINITY : s < 0x1p-126F ? 0x1p-126F : s, true};
    return given(s);
  }

  [[nodiscard]] FP8CHECK_DEVICE uint8_t code(float x, const Scale& scale) const {
    const float top = has(no_clamp) ? from_fp8(out, Fp8(out).largest_code) : top_code();
    float y = scale.apply(x);
    if (fabsf(x) == INFINITY && !is_nan(scale.stored)) {
      if (has(inf_to_nan)) return to_fp8(out, NAN, true);
      if (has(inf_to_end)) y = x;
    }
    if (is_nan(y) && has(nan_to_zero)) y = 0;
    if (y > top || (is_nan(y) && has(nan_to_high))) y = top;
    if (y < -top || (is_nan(y) && has(nan_to_low))) y = -top;
    return to_fp8(out, y, true);
  }

 private:
  static FP8CHECK_DEVICE uint32_t bits_of(float x) { return read<uint32_t>(&x); }
  static FP8CHECK_DEVICE bool is_nan(float x) { return (bits_of(x) & 0x7FFFFFFF) > 0x7F800000; }
  [[nodiscard]] FP8CHECK_DEVICE bool has(uint32_t any) const { return (steps & any) != 0; }

  [[nodiscard]] FP8CHECK_DEVICE float top_code() const {
    if (range > 0) return range;
    return has(range_224) && out == Format::e4m3fnuz ? 224 : from_fp8(out, Fp8(out).largest_code);
  }

  [[nodiscard]] FP8CHECK_DEVICE Scale invert(float amax, float top) const {
    float factor = amax > 0 && amax < INFINITY ? top / amax : 1;
    if (factor == INFINITY) {
      factor = in == Format::f32 ? 0x1.FFFFFEp127F : in == Format::f16 ? 65504 : 0x1.FEp127F;
    }
    if (has(round_up)) factor = float_with_bits(bits_of(factor) & 0xFF800000);
    return has(by_factor) ? Scale{1 / factor, factor, false} : given(1 / factor);
  }

  [[nodiscard]] FP8CHECK_DEVICE int byte_above(float s) const {
    if (s <= 0x1p-127F) return 0;
    if (s == INFINITY) return has(no_infinite_s) ? 254 : 255;
    // Doubling makes s normal.
    const bool subnormal = s < 0x1p-126F;
    const uint32_t bits = bits_of(subnormal ? 2 * s : s);
    const int byte = static_cast<int>(bits >> 23) - (subnormal ? 1 : 0);
    const auto excess = static_cast<float>(bits & 0x7FFFFF) * 0x1.715476p-23F;  // of the log2
    const auto whole = static_cast<float>(has(by_log) ? byte - 127 : 0);
    return whole + excess > whole ? byte + 1 : byte;
  }

  [[nodiscard]] FP8CHECK_DEVICE int byte_from_exponent(float amax, float top) const {
    if (amax == INFINITY && has(no_infinite_s)) return 254;
    const uint32_t added = carry == kHalfCode ? 1U << (22 - Fp8(out).fraction_bits) : carry;
    const int byte = static_cast<int>((bits_of(amax) + added) >> 23) + 127 -
                     static_cast<int>(bits_of(top) >> 23);
    return byte < 0 ? 0 : byte;
  }
};

// The quantizer as the call's keys change it.
Quantizer with_stated_keys(const Call& call, Quantizer quantizer);

// That of a named recipe, for scales that each cover a "group", a "token" or a "tensor".
Quantizer find_quantizer(std::string_view recipe, std::string_view scope, Format in, Format out);

// Quantizes `x` with one scale for each block of `height` x `width`. A length of 0 stands for the
// whole of that dimension.
void quantize_blocks(const Call& call, const Quantizer& quantizer, const Matrix& x,
                     const Matrix& out, const Scales& scales, int64_t height, int64_t width);

}  // namespace fp8check::device
