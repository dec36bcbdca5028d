#include "units/special_functions.h"

#include <cmath>
#include <limits>

namespace fp8check {
namespace {

constexpr auto kCanonicalNan = std::bit_cast<float>(0x7FFFFFFF);
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLeastNormalF32 = 0x1p-126F;
constexpr float kLargestWithReciprocal = 0x1p126F;  // above this, 1/x is subnormal

int32_t fraction_field(float x) { return std::bit_cast<int32_t>(x) & 0x7FFFFF; }
int32_t unbiased_exponent(float x) { return (std::bit_cast<int32_t>(x) >> 23 & 0xFF) - 127; }
bool is_tiny(float x) { return std::abs(x) < kLeastNormalF32; }
float flush_tiny(float x) { return is_tiny(x) ? std::copysign(0.0F, x) : x; }

// significand * 2^(exponent - 24), for a significand from 2^23 to 2^24; zero if that is subnormal.
float from_significand(int32_t significand, int32_t exponent) {
  return flush_tiny(std::bit_cast<float>(std::max((exponent + 125) * 0x800000 + significand, 0)));
}

// The instructions FMUL and FMUL.FTZ.
float gpu_product(float a, float b) { return std::isnan(a * b) ? kCanonicalNan : a * b; }
float gpu_product_ftz(float a, float b) {
  // A product is flushed if it is still under 2^-126 once it is rounded to 24 bits.
  const double exact = double{flush_tiny(a)} * flush_tiny(b);
  if (std::abs(exact) < 0x1.FFFFFFp-127) return std::signbit(exact) ? -0.0F : 0.0F;
  return gpu_product(flush_tiny(a), flush_tiny(b));
}

}  // namespace

float SpecialFunctions::rcp_ftz(float x) const {
  if (std::isnan(x)) return kCanonicalNan;
  if (std::isinf(x)) return std::copysign(0.0F, x);
  if (is_tiny(x)) return std::copysign(kInfinity, x);
  const int32_t fraction = fraction_field(x);
  const int32_t offset = fraction & 0xFFFF;  // its 16 bits go to the top of the squarer
  const int32_t sum = rcp_table.segments[fraction >> 16].at(
      offset, Quadratic::truncated_square(2 * offset), rcp_table.bias);
  const int32_t significand = fraction == 0 ? 1 << 24 : sum >> 2;
  return std::copysign(from_significand(significand, -unbiased_exponent(x)), x);
}

float SpecialFunctions::rsqrt_ftz(float x) const {
  if (is_tiny(x)) return std::copysign(kInfinity, x);
  if (std::isnan(x) || x < 0) return kCanonicalNan;
  if (std::isinf(x)) return 0;
  const int32_t exponent = unbiased_exponent(x);
  const int32_t place = (exponent & 1) << 23 | fraction_field(x);  // in [1, 4)
  const int32_t offset = place & 0x1FFFF;
  const int32_t sum = rsqrt_table.segments[place >> 17].at(
      offset, 4 * Quadratic::truncated_square(offset), rsqrt_table.bias);
  return from_significand(place == 0 ? 1 << 24 : sum >> 3, -(exponent >> 1));
}

float SpecialFunctions::lg2_ftz(float x) const {
  if (is_tiny(x)) return -kInfinity;
  if (std::isnan(x) || x < 0) return kCanonicalNan;
  if (std::isinf(x)) return x;
  if (x == 1) return 0;  // other powers of two are not special
  const int64_t offset = fraction_field(x) & 0x1FFFF;
  const int64_t square = Quadratic::truncated_square(static_cast<int32_t>(offset));
  const auto [c0, c1, c2] = lg2_table.segments[fraction_field(x) >> 17];
  // A result near zero shows the sum's low bits, down to 2^-36.
  const int64_t sum = (int64_t{c0} << 12) + c1 * offset + 2 * square * c2 + lg2_table.bias;
  const int64_t fixed = (int64_t{unbiased_exponent(x)} << 36) + (sum >> 2);
  const auto magnitude = static_cast<uint64_t>(fixed < 0 ? ~fixed : fixed);
  const int dropped = std::max(static_cast<int>(std::bit_width(magnitude)) - 24, 0);
  return static_cast<float>(magnitude >> dropped << dropped) * (fixed < 0 ? -0x1p-36F : 0x1p-36F);
}

float SpecialFunctions::ex2(float x) const {
  return x < -126 ? ex2_ftz(x / 2) * ex2_ftz(x / 2) : ex2_ftz(x);
}

float SpecialFunctions::rcp(float x) const { return div_full(1, x); }

float SpecialFunctions::rsqrt(float x) const {
  return is_tiny(x) ? gpu_product(rsqrt_ftz(x * 0x1p24F), 0x1p12F) : rsqrt_ftz(x);
}

float SpecialFunctions::lg2(float x) const {
  if (x < 0) return kCanonicalNan;
  return is_tiny(x) ? lg2_ftz(x * 0x1p24F) - 24 : lg2_ftz(x);
}

float SpecialFunctions::div_approx(float a, float b) const {
  const float factor = is_tiny(b) ? 0x1p24F : 1;
  return gpu_product(a * factor, rcp_ftz(b * factor));
}

float SpecialFunctions::div_approx_ftz(float a, float b) const {
  return gpu_product_ftz(a, rcp_ftz(b));
}

float SpecialFunctions::div_full_prescale(float b) {
  return std::abs(b) > kLargestWithReciprocal ? 0.25F : is_tiny(b) ? 0x1p24F : 1;
}

float SpecialFunctions::div_full(float a, float b) const {
  const float factor = div_full_prescale(b);
  return gpu_product(a * factor, rcp_ftz(b * factor));
}

float SpecialFunctions::div_full_ftz(float a, float b) const {
  if (std::abs(b) <= kLargestWithReciprocal) return div_approx_ftz(a, b);
  return div_approx_ftz(gpu_product_ftz(a, 0.25F), b * 0.25F);
}

}  // namespace fp8check
