// NVIDIA's special-function unit, and the approximate PTX instructions that are built on it.
// docs/matrix-units.md says how the models are compared with a GPU.
//
// On sm_90, ex2 is within 1.40 ULP on [1, 2), rcp within 0.98 ULP, rsqrt within 1.52 ULP, and lg2
// within 2^-22.5 on [1, 2). The forms without .ftz were read from the SASS of CUDA 13.0.
//
// To fit the tables for another GPU:
// 1. Record the .ftz form on every f32 in [1, 2), or in [1, 4) for rsqrt.
// 2. Fit a quadratic to each segment by least squares, leaving out x = 1. Round its linear and
//    square coefficients to multiples of their last bits, which gives c1 and c2. The last bits are:
//             ex2     rcp     rsqrt   lg2
//      c0     2^-25   2^-26   2^-26   2^-26
//      c1     2^-15   2^-16   2^-17   2^-15
//      c2     2^-11   2^-10   2^-11   2^-10
// 3. Subtract the linear and square terms from each result. With the right truncated_square, the
//    remainders in a segment differ by less than 1 ULP. If it drops one column of partial products
//    too many or too few, they differ by about 1.1 ULP.
// 4. Each result was truncated. So c0 + bias is at least every remainder, and is less than every
//    remainder plus its ULP. Take the least bias for which every segment has a multiple of c0's
//    last bit in that range.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "units/unit.h"

namespace fp8check {

// The top bits of a 23-bit fraction pick a segment, and the rest are an offset into it. The unit
// then sums c0, c1 * offset, c2 * truncated_square(offset) and a bias, in fixed point.
struct Quadratic {
  int32_t c0, c1, c2;

  // x * x / 2^19, for x under 2^17. The squarer adds 2^(2i) for each bit i of x, and 2^(i+j+1) for
  // each pair of bits i > j, but leaves out every term under 2^19.
  static constexpr int32_t truncated_square(int32_t x) {
    int32_t sum = 0;
#pragma GCC unroll 7
    for (int i = 10; i < 17; ++i) {
      const int32_t row = (1 << (2 * i - 19)) + ((x & ((1 << i) - 1)) >> (18 - i));
      sum += row & -((x >> i) & 1);
    }
    return sum;
  }

  // c0 + floor((c1 * offset + c2 * square + bias) / 2^13). The offset is split so that every
  // product fits in 32 bits.
  [[nodiscard]] constexpr int32_t at(int32_t offset, int32_t square, int32_t bias) const {
    return c0 + c1 * (offset >> 13) + ((c1 * (offset & 0x1FFF) + c2 * square + bias) >> 13);
  }
};

// Each function is the f32 instruction of that name: ex2_ftz is ex2.approx.ftz.f32, and div_full is
// div.full.f32. With .ftz, subnormal inputs and results count as zeros of their sign. Every NaN
// result is 0x7FFFFFFF.
struct SpecialFunctions {
  template <size_t kSegments>
  struct Table {
    int32_t bias;
    std::array<Quadratic, kSegments> segments;
  };

  std::string name;
  Evidence evidence;
  Table<64> ex2_table;     // 2^f for f in [0, 1), with c0 in units of 2^-25
  Table<128> rcp_table;    // 1/x for x in [1, 2), in units of 2^-26
  Table<128> rsqrt_table;  // 1/sqrt(x) for x in [1, 2) and then [2, 4), in units of 2^-27
  Table<64> lg2_table;     // log2(x) for x in [1, 2), in units of 2^-26

  // It has no branch and no floating-point operation, so a loop over it can be vectorised.
  [[nodiscard]] float ex2_ftz(float x) const {
    const auto bits = std::bit_cast<int32_t>(x);
    const int32_t magnitude = bits & 0x7FFFFFFF;
    // |x| is cut to 23 fraction bits. From 128 on, only its being that large matters.
    const int32_t significand = (bits & 0x7FFFFF) | 0x800000;
    const int32_t cut = (significand << 7) >> std::clamp(134 - (magnitude >> 23), 0, 31);
    // A negative integer is negated exactly, and any other negative number by one's complement.
    const int32_t negative = bits >> 31;
    const int32_t fixed = (cut ^ negative) + (negative & ((cut & 0x7FFFFF) == 0 ? 1 : 0));
    const int32_t offset = fixed & 0x1FFFF;
    const Quadratic& segment = ex2_table.segments[(fixed >> 17) & 63];
    const int32_t power = segment.at(offset, Quadratic::truncated_square(offset), ex2_table.bias);
    const int32_t exponent = std::clamp((fixed >> 23) + 127, 0, 255);
    const int32_t fraction = (power >> 2) & (exponent > 0 && exponent < 255 ? 0x7FFFFF : 0);
    const int32_t nan = magnitude > 0x7F800000 ? 0x7FFFFFFF : 0;
    return std::bit_cast<float>(exponent << 23 | fraction | nan);
  }
  [[nodiscard]] float rcp_ftz(float x) const;
  [[nodiscard]] float rsqrt_ftz(float x) const;
  [[nodiscard]] float lg2_ftz(float x) const;

  // The compiler expands each of the rest into one of those four and f32 arithmetic.
  [[nodiscard]] float ex2(float x) const;
  [[nodiscard]] float rcp(float x) const;
  [[nodiscard]] float rsqrt(float x) const;
  [[nodiscard]] float lg2(float x) const;

  // Each is a * rcp_ftz(b) for ordinary operands. ptxas may fuse that product with an addition that
  // follows, and it takes the correctly rounded reciprocal of a constant b.
  [[nodiscard]] float div_approx(float a, float b) const;
  [[nodiscard]] float div_approx_ftz(float a, float b) const;
  [[nodiscard]] float div_full(float a, float b) const;
  [[nodiscard]] float div_full_ftz(float a, float b) const;

  // div_full first multiplies a and b by this power of two, which makes b and 1/b normal.
  static float div_full_prescale(float b);
};

// The unit of sm_90.
const SpecialFunctions& hopper_special_functions();

}  // namespace fp8check
