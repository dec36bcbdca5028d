// What every legal schedule of a Gemm can give. docs/bounds.md derives each formula.
#pragma once

#include <algorithm>
#include <cmath>

#include "format_traits.h"
#include "gemm.h"

namespace fp8check {

constexpr int kNoBit = 1000;  // the lowest set bit of zero

// An operand's weight in Block::magnitude. A unit aligns a subnormal as if it were the least
// normal, so it weighs twice that: half the weight of a product still covers its stored exponent.
// Inf and NaN weigh nothing, so that a magnitude says whether the products beside them overflow.
inline double weight_of(Dtype dtype, double x) {
  if (!std::isfinite(x)) return 0;
  const double least_normal = is_integer(dtype) ? 0 : pow2(format_of(dtype).min_exponent());
  return x != 0 && std::abs(x) < least_normal ? 2 * least_normal : std::abs(x);
}

// One element's unscaled products over Gemm::block() of K.
struct Block {
  int64_t length;
  double a_scale, b_scale;
  double sum;
  double magnitude;  // sum of weight_of(a) * weight_of(b), or slightly more
  int lowest_bit;    // every product is a multiple of 2^lowest_bit; only Exactness reads it

  // No partial sum, in any order, and no 2^(stored exponent) of a product is larger.
  [[nodiscard]] double reach() const { return (magnitude + std::abs(sum)) / 2; }
};

Block block_at(const Gemm& gemm, int64_t row, int64_t column, int64_t begin);

// Zero if there is no bias, or if it is added after rounding.
double bias_in_sum(const Gemm& gemm, int64_t column);

// An element's sum, and how far a kernel's can be from it before output_code. A limit is infinite
// where an intermediate can overflow, and then any result is legal.
struct Estimate {
  double sum;     // within `error` of the exact sum
  double error;   // which each limit includes
  double narrow;  // the limit for any legal unit
  double wide;    // the limit for a unit that keeps 24 bits
  double slack;   // no limit: differences under this say nothing about the unit
};

// Builds an Estimate from an element's blocks, in ascending K.
class Estimator {
 public:
  void add(const Block& block) {
    const double sa = std::abs(block.a_scale);
    const double sb = std::abs(block.b_scale);
    const double scaled = block.sum * (block.a_scale * block.b_scale);
    const double reach = block.reach() * (sa * sb);
    sum_ += scaled;
    lowest_ = std::min(lowest_, sum_);
    highest_ = std::max(highest_, sum_);
    block_sums_ += std::abs(scaled);
    reaches_ += reach;
    largest_reach_ = std::max(largest_reach_, reach);
    largest_intermediate_ =
        std::max({largest_intermediate_, sa * sb, block.reach() * std::max({1.0, sa, sb})});
    underflow_ += block.magnitude > 0 ? block.magnitude + 128 * (1 + sa) * (1 + sb) : 0;
  }

  [[nodiscard]] Estimate finish(const Gemm& gemm, int64_t column) const;

 private:
  double sum_ = 0;
  double lowest_ = 0, highest_ = 0;  // of the running sum, between blocks
  double block_sums_ = 0;
  double reaches_ = 0;
  double largest_reach_ = 0;
  double largest_intermediate_ = 0;
  double underflow_ = 0;  // in units of the least normal f32
};

Estimate estimate(const Gemm& gemm, int64_t row, int64_t column);

// Decides from an element's blocks, in ascending K, whether every legal schedule gives its exact
// sum, so that the only rounding is the output's. Then Estimate::sum is exact too.
class Exactness {
 public:
  void add(const Gemm& gemm, const Block& block);
  [[nodiscard]] bool holds(const Gemm& gemm, int64_t column) const;

 private:
  struct Terms {
    double sum = 0;
    double magnitude = 0;
    int lowest_bit = kNoBit;

    void add(const Terms& other);
    // Whether every partial sum, in any order, has at most this many significant bits.
    [[nodiscard]] bool fit(int bits) const;
  };
  Terms run_;  // what a unit may hold when the next block starts
  Terms all_;
  double unscaled_ = 0;       // the most that can be summed before a scale is applied
  bool all_in_unit_ = false;  // whether a narrow unit may hold the whole sum, bias included
  bool exact_ = true;
  bool finite_scales_ = true;
  bool nan_scale_ = false;  // which makes the sum NaN, in any order
};

bool is_exact(const Gemm& gemm, int64_t row, int64_t column);

struct Interval {
  double low, high;
};

// The sums that a narrow unit can give for one element: its runs replayed over every legal cut of
// K, and the f32 arithmetic after it bounded. For a promoted contract with f32 partials.
Interval every_cut(const Gemm& gemm, const Unit& unit, int64_t row, int64_t column);

}  // namespace fp8check
