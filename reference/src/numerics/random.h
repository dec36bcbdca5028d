#pragma once

#include <cstdint>

namespace fp8check {

// A counter-based generator (SplitMix64) whose distributions use exact arithmetic only, so that a
// seed means the same bytes on every machine.
class Random {
 public:
  explicit Random(uint64_t seed) : counter_(mix(seed)) {}

  // An independent generator, which depends on `stream` and on how far this one has advanced.
  [[nodiscard]] Random fork(uint64_t stream) const {
    return Random(counter_ ^ mix(stream + kStep));
  }

  uint64_t bits() { return mix(counter_ += kStep); }

  // In [0, count), for a count under 2^32.
  int64_t below(int64_t count) { return static_cast<int64_t>((bits() >> 32) * count >> 32); }

  // In [low, high].
  int between(int low, int high) { return low + static_cast<int>(below(high - low + 1)); }

  double sign() { return bits() % 2 == 0 ? 1 : -1; }

  // In [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

  // Bell-shaped with mean 0 and variance 1: the sum of four uniform values.
  double normal() {
    const uint64_t word = bits();
    const uint64_t sum =
        (word & 0xFFFF) + (word >> 16 & 0xFFFF) + (word >> 32 & 0xFFFF) + (word >> 48);
    constexpr double kSqrt3 = 1.7320508075688772;
    return (static_cast<double>(sum) - 2 * 0xFFFF) * (kSqrt3 * 0x1p-16);
  }

 private:
  static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;

  static constexpr uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  uint64_t counter_;
};

}  // namespace fp8check
