#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numbers>

namespace fp8check {

// The nearest integer, for |x| under 2^51.
constexpr double nearest_integer(double x) { return x + 0x1.8p52 - 0x1.8p52; }

// 2^x within 2^-50 of its value, for x held to [-1000, 1000]. Unlike a libm's, it has the same bits
// everywhere. It is exact for an integer.
inline double two_to(double x) {
  // The Taylor series of e^(f ln 2), whose next term is under 2^-52 for |f| <= 1/2.
  static constexpr auto kSeries = [] {
    std::array<double, 13> terms{1};
    for (size_t n = 1; n < terms.size(); ++n) {
      terms[n] = terms[n - 1] * std::numbers::ln2 / static_cast<double>(n);
    }
    return terms;
  }();
  const double held = std::min(std::max(x, -1000.0), 1000.0);
  const double biased = held + (0x1.8p52 + 1023);  // its low bits are the result's exponent field
  const double f = held - (biased - (0x1.8p52 + 1023));
  double sum = 0;
#pragma GCC unroll 13
  for (size_t n = 1; n <= kSeries.size(); ++n) sum = sum * f + kSeries[kSeries.size() - n];
  return sum * std::bit_cast<double>(std::bit_cast<uint64_t>(biased) << 52);
}

}  // namespace fp8check
