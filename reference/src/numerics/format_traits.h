// The formats as data, and the one rounding routine.
#pragma once

#include <bit>
#include <cstdint>

#include "fp8check/format.h"

namespace fp8check {

enum class Specials : uint8_t {
  ieee,      // the top exponent holds Inf and NaN
  finite,    // no Inf; all ones below the sign is NaN
  fnuz,      // no Inf; the code of -0 is NaN
  exponent,  // no sign, zero or subnormals; all ones is NaN
  integer
};

struct Format {
  std::string_view name;
  int bits;
  int fraction_bits;
  int bias;
  Specials specials;
  uint32_t largest_code;
  uint32_t nan_code;

  [[nodiscard]] constexpr int min_exponent() const {
    return (specials == Specials::exponent ? 0 : 1) - bias;
  }
  [[nodiscard]] constexpr uint32_t sign_bit() const {
    return specials == Specials::exponent ? 0 : uint32_t{1} << (bits - 1);
  }
};

const Format& format_of(Dtype dtype);

inline bool is_integer(Dtype dtype) { return format_of(dtype).specials == Specials::integer; }
inline bool is_fp8(Dtype dtype) { return dtype <= Dtype::e5m2fnuz; }
inline double largest(Dtype dtype) { return decode(dtype, format_of(dtype).largest_code); }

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
