// The formats as data, and the one rounding routine.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "fp8check/format.h"

namespace fp8check {

enum class FormatClass : uint8_t {
  element,  // floats of 8 bits or fewer, which tensors are quantized to
  scale,    // used for scales alone
  wide,     // floats of 16 bits or more
  signed_integer,
  unsigned_integer
};

enum class Specials : uint8_t {
  ieee,      // the top exponent holds Inf and NaN
  finite,    // no Inf; all ones below the sign is NaN
  fnuz,      // no Inf; the code of -0 is NaN
  exponent,  // no sign, zero or subnormals; all ones is NaN
  none       // every code is a finite number
};

struct Format {
  std::string_view name;
  std::string_view safetensors_name;
  FormatClass kind;
  int bits;
  int fraction_bits;
  int bias;
  Specials specials;
  uint32_t largest_code;
  uint32_t nan_code;               // if has_nan()
  std::optional<Dtype> sibling{};  // the format that differs only in being fnuz or not

  // A format of under 8 bits keeps one code in the low bits of each byte. Packing is a Layout.
  [[nodiscard]] constexpr int bytes() const { return (bits + 7) / 8; }
  [[nodiscard]] constexpr bool is_integer() const {
    return kind == FormatClass::signed_integer || kind == FormatClass::unsigned_integer;
  }
  [[nodiscard]] constexpr bool has_nan() const { return specials != Specials::none; }
  // The byte that fills an output before a kernel runs. It makes every element NaN if the format
  // has one. Under 8 bits it is no code at all, and decodes as NaN too. An integer takes it for a
  // number, so only a second run with another byte shows that the kernel left it there.
  [[nodiscard]] constexpr uint8_t poison_byte() const {
    return specials == Specials::fnuz ? nan_code : 0xFF;
  }
  [[nodiscard]] constexpr int min_exponent() const {
    return (specials == Specials::exponent ? 0 : 1) - bias;
  }
  [[nodiscard]] constexpr uint32_t sign_bit() const {
    return specials == Specials::exponent ? 0 : uint32_t{1} << (bits - 1);
  }
};

// One row for each Dtype, in its order, which means nothing else.
inline constexpr auto kFormats = [] {
  using enum FormatClass;
  using enum Specials;
  return std::to_array<Format>({
      // name, in safetensors, class, bits, fraction, bias, specials, largest, NaN, sibling
      {"e4m3fn", "F8_E4M3", element, 8, 3, 7, finite, 0x7E, 0x7F, Dtype::e4m3fnuz},
      {"e5m2", "F8_E5M2", element, 8, 2, 15, ieee, 0x7B, 0x7E, Dtype::e5m2fnuz},
      {"e4m3fnuz", "F8_E4M3FNUZ", element, 8, 3, 8, fnuz, 0x7F, 0x80, Dtype::e4m3fn},
      {"e5m2fnuz", "F8_E5M2FNUZ", element, 8, 2, 16, fnuz, 0x7F, 0x80, Dtype::e5m2},
      {"e8m0", "F8_E8M0", scale, 8, 0, 127, exponent, 0xFE, 0xFF},
      {"f16", "F16", wide, 16, 10, 15, ieee, 0x7BFF, 0x7E00},
      {"bf16", "BF16", wide, 16, 7, 127, ieee, 0x7F7F, 0x7FC0},
      {"f32", "F32", wide, 32, 23, 127, ieee, 0x7F7FFFFF, 0x7FC00000},
      {"int8", "I8", signed_integer, 8, 0, 0, none, 0x7F, 0},
      {"uint8", "U8", unsigned_integer, 8, 0, 0, none, 0xFF, 0},
      {"int32", "I32", signed_integer, 32, 0, 0, none, 0x7FFFFFFF, 0},
      {"int64", "I64", signed_integer, 64, 0, 0, none, 0, 0},
      {"f64", "F64", wide, 64, 52, 1023, ieee, 0, 0},  // its codes are doubles, and are not rounded
  });
}();

constexpr const Format& format_of(Dtype dtype) { return kFormats[static_cast<size_t>(dtype)]; }

constexpr bool is_integer(Dtype dtype) { return format_of(dtype).is_integer(); }
constexpr bool is_fp8(Dtype dtype) {
  return format_of(dtype).kind == FormatClass::element && format_of(dtype).bits == 8;
}
constexpr bool is_half(Dtype dtype) {
  return format_of(dtype).kind == FormatClass::wide && format_of(dtype).bits == 16;
}
// A format with no sibling is its own.
constexpr Dtype sibling_of(Dtype dtype) { return format_of(dtype).sibling.value_or(dtype); }
inline double largest(Dtype dtype) { return decode(dtype, format_of(dtype).largest_code); }

// In the order of the table.
const std::vector<Dtype>& all_dtypes();
const std::vector<Dtype>& fp8_dtypes();

// The functions of fp8check/format.h, for any row. In a format with no NaN, every overflow
// saturates, and encoding a NaN throws Error: converters disagree, so the caller must choose.
double decode(const Format& format, uint64_t code);
uint32_t encode(const Format& format, double value, Rounding rounding, Overflow overflow);
double ulp_distance(const Format& format, uint64_t first, uint64_t second);

// 2^exponent, for a normal double.
constexpr double pow2(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// floor(log2 |x|), for a normal double; -1023 for zero.
constexpr int exponent_of(double x) {
  return static_cast<int>(std::bit_cast<uint64_t>(x) >> 52 & 0x7FF) - 1023;
}

// The largest q for which a finite, non-zero x is a multiple of 2^q.
constexpr int lowest_bit_of(double x) {
  return exponent_of(x) - 52 + std::countr_zero(std::bit_cast<uint64_t>(x) | uint64_t{1} << 52);
}

// The spacing of the format's values around x.
double ulp_at(Dtype dtype, double x);

// The usual cast: nearest even, with IEEE overflow.
inline uint32_t nearest_code(Dtype dtype, double x) {
  return encode(dtype, x, Rounding::nearest_even, Overflow::ieee);
}
inline double round_to(Dtype dtype, double x) { return decode(dtype, nearest_code(dtype, x)); }

}  // namespace fp8check
