// What every legal schedule of a Gemm can give. docs/bounds.md derives each formula.
#pragma once

#include <algorithm>
#include <cmath>

#include "gemm/gemm.h"
#include "numerics/format_traits.h"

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

// What an Estimate needs to know of an element's blocks.
struct BlockTotals {
  double sum = 0;
  double lowest = 0, highest = 0;  // of the running sum, between blocks
  double block_sums = 0;
  double reaches = 0;
  double largest_reach = 0;
  double largest_intermediate = 0;
  double underflow = 0;  // in units of the least normal f32

  // In ascending K.
  void add(const Block& block);
};

// Holds the factors that all elements of a Gemm share.
class Estimator {
 public:
  explicit Estimator(const Gemm& gemm);
  [[nodiscard]] Estimate finish(const BlockTotals& totals, int64_t column) const;

 private:
  const Gemm& gemm_;
  double straddle_;                   // how many blocks can reach each product
  double own_error_, f32_error_;      // relative to the total
  double wide_error_, narrow_error_;  // relative to what the unit holds
  double slices_, slice_error_, least_partial_, largest_partial_;
  double unscaled_blocks_;
  bool integers_;
};

Estimate estimate(const Gemm& gemm, int64_t row, int64_t column);

// Decides from an element's blocks, in ascending K, whether every legal schedule gives its exact
// sum, so that the only rounding is the output's. Then Estimate::sum is exact too.
class Exactness {
 public:
  struct Terms {
    double sum = 0;
    double magnitude = 0;
    int lowest_bit = kNoBit;

    void add(const Terms& other);
    // Whether every partial sum, in any order, has at most this many significant bits.
    [[nodiscard]] bool fit(int bits) const;
  };

  void add(const Gemm& gemm, const Block& block);
  [[nodiscard]] bool holds(const Gemm& gemm, int64_t column) const;

  // The conditions on all scaled products and the bias together. `scale` is that of any block.
  static bool whole_sum_fits(const Gemm& gemm, Terms all, double bias, double scale);

 private:
  Terms run_;  // what a unit may hold when the next block starts
  Terms all_;
  double unscaled_ = 0;  // the most that can be summed before a scale is applied
  double scale_ = 0;
  bool exact_ = true;
  bool finite_scales_ = true;
  bool nan_scale_ = false;  // which makes the sum NaN, in any order
};

bool is_exact(const Gemm& gemm, int64_t row, int64_t column);

struct MinMax {
  double low, high;
};

// The sums that a narrow unit can give for one element: its runs replayed over every legal cut of
// K, and the f32 arithmetic after it bounded. For a promoted contract with f32 partials.
MinMax every_cut(const Gemm& gemm, const Unit& unit, int64_t row, int64_t column);

}  // namespace fp8check
