// What every legal attention kernel can give. docs/bounds.md#attention derives each formula.
#pragma once

#include <cmath>
#include <utility>

#include "attention/attention.h"
#include "numerics/format_traits.h"

namespace fp8check {

// weight_of() for the operands of one tensor, in the format that they are multiplied in.
class Aligned {
 public:
  Aligned(const Head& head, Dtype stored) {
    const Dtype dequantize = head.contract().dequantize;
    least_normal_ = pow2(format_of(dequantize == Dtype::f32 ? stored : dequantize).min_exponent());
  }
  double operator()(double x) const {
    if (x == 0 || !std::isfinite(x)) return 0;
    return std::abs(x) < least_normal_ ? 2 * least_normal_ : std::abs(x);
  }

 private:
  double least_normal_;
};

// What the bound needs to know of one head's keys and values.
struct HeadFacts {
  explicit HeadFacts(const Head& head);

  // Of K. Magnitudes are by weight_of().
  std::vector<double> column_peaks;
  std::vector<int> column_lowest_bits;
  double longest_key = 0;     // Euclidean
  int64_t most_in_a_key = 0;  // non-zero elements

  // Of V: the most non-zero elements in a column, and in kPromotion consecutive keys of one.
  int64_t most_in_a_column = 0, most_in_a_run = 0;
  double largest_value = 0;
  int lowest_value_bit;
  std::vector<std::vector<int64_t>> non_finite;  // each column's keys that hold NaN or Inf

 private:
  void study_keys(const Head& head);
  void study_values(const Head& head);
};

// One row's logits, in powers of two, less their maximum.
struct Logits {
  // Without `any_unit`, the dots already hold what a narrow unit loses, if one is used.
  Logits(const Head& head, const HeadFacts& facts, const Query& query, std::span<const double> dots,
         bool any_unit = true);

  std::vector<double> values;
  bool finite = true, nan = false;
  double dot_error = 0;    // the most that q.k can move one of them
  double scale_error = 0;  // the same for the f32 arithmetic after it
  bool inexact_if_narrow = false;
  bool flat = false;  // every product of q and k is zero, and so is every kernel's logit

  [[nodiscard]] double error() const { return dot_error + scale_error; }
  // The least and the most that one lies above its nearest integer. Faint keys are left out.
  [[nodiscard]] std::pair<double, double> residues() const;
  // The most that a difference of two of them, as a kernel has them, can be from an integer.
  [[nodiscard]] double spread() const;
  // The keys below the maximum, if each has the maximum on both sides; otherwise none.
  [[nodiscard]] std::vector<int64_t> keys_between_maxima() const;
  // The factor by which such a key's weight can be off before its cast.
  [[nodiscard]] double leeway() const;
  // A key under this level is faint.
  [[nodiscard]] double faint_level() const;
};

// One row's weights, and how far a kernel's can be from them.
struct Weights {
  // `tile_spread` is the largest Logits::spread() of the head's rows, if p_scale is per tile.
  Weights(const Head& head, const HeadFacts& facts, const Logits& logits, double tile_spread);

  // A key whose casts are known, so that its interval need not be centred on its exact weight.
  struct Pinned {
    int64_t key;   // counted from the row's first
    double shift;  // from its exact weight to the middle of its interval
    double cast;   // what a cast to FP8 adds to its weight, if every tile casts it alike
  };

  std::vector<double> exact;
  std::vector<double> radii;      // of each weight, as it multiplies v
  std::vector<double> variances;  // of each weight; none if the row is unfit for statistics
  std::vector<Pinned> pinned;
  double total = 0, least_total = 0, most_total = 0;  // the denominator
  double gain = 0;  // that legal errors may share; 0 if there are no variances
  bool bounded = true;
  bool inexact_if_narrow;  // as in Logits
};

// One element's sums over the row's keys. A v that is not finite counts as zero.
struct WeightedSums {
  double exact = 0;     // of Weights::exact * v
  double radius = 0;    // of Weights::radii * weight_of(v)
  double variance = 0;  // of Weights::variances * v^2
};

struct AttentionEstimate {
  double exact = 0;  // with unrounded weights
  double low = 0, high = 0;
  double noise = 0;  // the standard deviation of a noisy kernel's error; 0 if there is none to give
  // What a cast of the pinned weights to FP8 adds, and the most that all else can add.
  double cast = 0, slack = 0;
  bool may_be_nan = false;  // a hidden key's v is not finite
};

struct RowEstimate {
  std::vector<AttentionEstimate> elements;
  double gain = 0;                 // as in Weights
  bool inexact_if_narrow = false;  // as in Logits
};

RowEstimate finish_row(const Head& head, const HeadFacts& facts, const Query& query,
                       const Weights& weights, std::span<const WeightedSums> sums);

// The scalar model. fast::estimate() gives the same up to the order of its sums.
RowEstimate estimate(const Head& head, const HeadFacts& facts, const Query& query,
                     const Logits& logits, double tile_spread);

}  // namespace fp8check
