// Number formats. The FP8 and e8m0 formats follow the OCP 8-bit Floating Point and Microscaling
// specifications; the fnuz forms are AMD's, with one NaN (0x80), no Inf and no -0.
#pragma once

#include <cstdint>
#include <string_view>

namespace fp8check {

enum class Dtype : uint8_t {
  e4m3fn,
  e5m2,
  e4m3fnuz,
  e5m2fnuz,
  e8m0,
  f16,
  bf16,
  f32,
  int8,
  uint8,
  int32,
  int64,
  f64  ///< For fp8check/numerics.h. No kernel takes it.
};

enum class Rounding : uint8_t { nearest_even, nearest_away, toward_zero, up, down };

enum class Overflow : uint8_t {
  saturate,  ///< Overflow and Inf give the largest finite value.
  ieee       ///< As IEEE 754, with NaN in place of Inf where the format has no Inf.
};

std::string_view name_of(Dtype dtype);

/// Also takes the spellings of torch, numpy and safetensors. Throws Error.
Dtype parse_dtype(std::string_view name);

/// Bytes per element.
int size_of(Dtype dtype);

/// The value of a code, exactly.
double decode(Dtype dtype, uint64_t code);

/// The code of `value`, rounded once. Throws Error for an integer type or f64. e8m0 has no sign
/// and no zero: a negative value gives NaN, and so does zero unless saturating.
uint32_t encode(Dtype dtype, double value, Rounding rounding, Overflow overflow);

/// Steps between two codes. +0 equals -0, any NaN equals any other, and a NaN is infinitely far
/// from a number.
double ulp_distance(Dtype dtype, uint64_t first, uint64_t second);

}  // namespace fp8check
