#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

namespace fp8check {

// A sum of doubles with no rounding error, held as non-overlapping parts of rising magnitude
// (Shewchuk, "Adaptive Precision Floating-Point Arithmetic", 1997).
class ExactSum {
 public:
  void add(double x) {
    if (!std::isfinite(x)) {
      special_ += x;
      return;
    }
    size_t kept = 0;
    for (const double part : parts_) {
      const double sum = x + part;
      const double error = std::abs(x) < std::abs(part) ? x - (sum - part) : part - (sum - x);
      if (error != 0) parts_[kept++] = error;
      x = sum;
    }
    parts_.resize(kept);
    if (x != 0) parts_.push_back(x);
  }

  void add_product(double x, double y) {
    const double product = x * y;
    add(product);
    if (std::isfinite(product)) add(std::fma(x, y, -product));
  }

  // The sum rounded to odd, so that rounding it again to a narrower format is correct.
  [[nodiscard]] double value() const {
    if (special_ != 0) return special_;
    double high = 0;
    for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
      const double sum = high + *part;
      const double error = *part - (sum - high);
      high = sum;
      if (error == 0) continue;
      const bool odd = std::bit_cast<uint64_t>(sum) % 2 == 1;
      return odd ? sum : std::nextafter(sum, error * INFINITY);
    }
    return high;
  }

 private:
  std::vector<double> parts_;
  double special_ = 0;  // Inf or NaN, once one was added
};

}  // namespace fp8check
