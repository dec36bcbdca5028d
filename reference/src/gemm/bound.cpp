#include "gemm/bound.h"

#include <cfloat>
#include <vector>

namespace fp8check {
namespace {

constexpr double kF32Roundoff = 0x1p-24;

// At least e^x - 1: what relative errors that total x can compound to.
double compounded(double x) { return x < 0.1 ? x * (1 + 0.6 * x) : std::expm1(x); }

// The relative error after this many f32 roundings.
double f32_error(double roundings) { return compounded(roundings * kF32Roundoff); }

// An addition for each cut of K, two multiplications by a scale, and the bias. A result scale adds
// its reciprocal, and a multiplication that counts twice, since each term may have its own.
double f32_roundings(const Gemm& gemm) {
  return static_cast<double>(ceil_div(gemm.k(), kCut) + (gemm.result_scale_rounds() ? 6 : 3));
}

// What a unit that keeps `bits` can lose on `products` terms, relative to the largest exact
// partial sum. Each product, and each step's c and result, lose under one unit of its window, and
// a step has at least 8 products. The losses compound, since they can raise c and so the window.
double unit_error(int bits, int64_t products) {
  return compounded((static_cast<double>(products) * (1 + 2.0 / 8) + 2) * pow2(1 - bits));
}

bool is_normal_f32(double x) { return std::abs(x) >= FLT_MIN && std::abs(x) <= FLT_MAX; }

}  // namespace

double bias_in_sum(const Gemm& gemm, int64_t column) {
  return gemm.bias.empty() || gemm.contract.bias_after_round ? 0 : gemm.bias[column];
}

Block block_at(const Gemm& gemm, int64_t row, int64_t column, int64_t begin) {
  const int64_t group = gemm.group_at(begin);
  const int64_t length = std::min(gemm.block(), gemm.k() - begin);
  Block block{length, gemm.a.scale(row, group), gemm.b.scale(column, group), 0, 0, kNoBit};
  for (int64_t k = begin; k < begin + length; ++k) {
    const double a = gemm.a.codes.value(row * gemm.k() + k);
    const double b = gemm.b.codes.value(column * gemm.k() + k);
    block.sum += a * b;
    block.magnitude += weight_of(gemm.a.codes.dtype(), a) * weight_of(gemm.b.codes.dtype(), b);
    if (a * b != 0) block.lowest_bit = std::min(block.lowest_bit, lowest_bit_of(a * b));
  }
  return block;
}

void BlockTotals::add(const Block& block) {
  const double sa = std::abs(block.a_scale);
  const double sb = std::abs(block.b_scale);
  const double scaled = block.sum * (block.a_scale * block.b_scale);
  const double reach = block.reach() * (sa * sb);
  sum += scaled;
  lowest = std::min(lowest, sum);
  highest = std::max(highest, sum);
  block_sums += std::abs(scaled);
  reaches += reach;
  largest_reach = std::max(largest_reach, reach);
  largest_intermediate =
      std::max({largest_intermediate, sa * sb, block.reach() * std::max({1.0, sa, sb})});
  underflow += block.magnitude > 0 ? block.magnitude + 128 * (1 + sa) * (1 + sb) : 0;
}

Estimator::Estimator(const Gemm& gemm)
    : gemm_(gemm),
      // With one scale along K, a run can straddle two blocks.
      straddle_(gemm.a.groups == 1 && gemm.k() > gemm.block() ? 3 : 1),
      own_error_(static_cast<double>(gemm.block() + ceil_div(gemm.k(), kCut)) * 0x1p-51),
      // A sum's error is relative to the total; a term's own roundings, to twice that.
      f32_error_(f32_error(f32_roundings(gemm) + 3)),
      // A run's last step counts as two products.
      wide_error_(unit_error(24, gemm.k() + 2 * ceil_div(gemm.k(), kCut))),
      narrow_error_(unit_error(
          kUnitBits, gemm.contract.promoted ? std::min(gemm.block(), gemm.k()) : gemm.k())),
      slices_(static_cast<double>(gemm.contract.splits > 0 ? gemm.contract.splits
                                                           : ceil_div(gemm.k(), kCut))),
      slice_error_(compounded(slices_ * ulp_at(gemm.contract.partials, 1) /
                              (gemm.contract.truncates() ? 1 : 2))),
      least_partial_(ulp_at(gemm.contract.partials, 0)),
      largest_partial_(largest(gemm.contract.partials)),
      unscaled_blocks_(gemm.a.groups == 1 ? f32_roundings(gemm) : 1),
      integers_(is_integer(gemm.a.codes.dtype())) {}

Estimate Estimator::finish(const BlockTotals& totals, int64_t column) const {
  const double bias = bias_in_sum(gemm_, column);
  const double total = totals.reaches + std::abs(bias);
  // The most that a sum over consecutive K can be, in either direction.
  const double chain =
      std::min(totals.reaches, totals.highest - totals.lowest + 2 * totals.largest_reach) +
      std::abs(bias);

  const double error = own_error_ * total;
  const double underflow = (totals.underflow + (bias != 0 ? 1 : 0)) * FLT_MIN;
  const bool narrow_partials = gemm_.contract.partials != Dtype::f32;
  // The limit, given what the unit loses. Each later stage also rounds the errors before it.
  const auto limit = [&](double lost) {
    lost += underflow;
    lost += f32_error_ * (total + lost);
    if (narrow_partials) {
      // Each slice is rounded once, and so is each sum of slices.
      lost += slices_ * least_partial_;
      lost += slice_error_ * (std::min(slices_ * chain, 2 * total) + lost);
    }
    return error + lost;
  };
  const double in_runs = straddle_ * totals.reaches + std::abs(bias);
  // However K is cut, a unit holds no more than `chain`.
  const double in_wide = wide_error_ * chain;
  const double in_narrow = narrow_error_ * (gemm_.contract.promoted ? in_runs : chain);
  const double wide = limit(in_wide);
  const double narrow = integers_ ? wide : limit(in_wide + in_narrow);

  // In some order, an f32 overflows in scaling or in the sum, or a 16-bit partial does.
  const bool overflows =
      totals.largest_intermediate * unscaled_blocks_ > FLT_MAX / 2 || total + narrow > FLT_MAX ||
      (narrow_partials && std::min(total, slices_ * chain) + narrow > largest_partial_);
  const double sum = totals.sum + bias;
  if (overflows) return {sum, error, INFINITY, INFINITY, INFINITY};
  return {sum, error, narrow, wide, 32 * kF32Roundoff * (totals.block_sums + std::abs(bias))};
}

Estimate estimate(const Gemm& gemm, int64_t row, int64_t column) {
  BlockTotals totals;
  for (int64_t k = 0; k < gemm.k(); k += gemm.block()) totals.add(block_at(gemm, row, column, k));
  return Estimator(gemm).finish(totals, column);
}

void Exactness::Terms::add(const Terms& other) {
  sum += other.sum;
  magnitude += other.magnitude;
  lowest_bit = std::min(lowest_bit, other.lowest_bit);
}

bool Exactness::Terms::fit(int bits) const {
  return magnitude == 0 || (magnitude + std::abs(sum)) / 2 < pow2(lowest_bit + bits);
}

void Exactness::add(const Gemm& gemm, const Block& block) {
  const double scale = block.a_scale * block.b_scale;
  nan_scale_ = nan_scale_ || std::isnan(block.a_scale) || std::isnan(block.b_scale);
  finite_scales_ = finite_scales_ && std::isfinite(scale);
  exact_ = exact_ && (scale == 0 || is_normal_f32(scale));
  if (!finite_scales_) return;

  // The finite products beside an Inf still count: if they overflow, they can turn it into NaN.
  const bool finite = std::isfinite(block.sum);
  if (!finite) all_.sum += block.sum * scale;
  const Terms products{finite ? block.sum : 0, block.magnitude, block.lowest_bit};
  if (block.magnitude != 0 && scale != 0) {
    all_.add({products.sum * scale, block.magnitude * std::abs(scale),
              block.lowest_bit + lowest_bit_of(scale)});
  }
  // Under one scale, the whole of K may be summed before it is scaled.
  unscaled_ = (gemm.a.groups == 1 ? unscaled_ : 0) + block.magnitude;
  for (const double factor : {1.0, block.a_scale, block.b_scale}) {
    exact_ =
        exact_ &&
        (block.magnitude == 0 || factor == 0 ||
         (is_normal_f32(factor * pow2(block.lowest_bit)) && is_normal_f32(factor * unscaled_)));
  }
  scale_ = scale;
  if (is_integer(gemm.a.codes.dtype())) return;
  if (gemm.a.groups == 1) {
    run_.add(products);
    exact_ = exact_ && run_.fit(kUnitBits);
    if (gemm.contract.promoted) run_ = products;
  } else {
    exact_ = exact_ && products.fit(kUnitBits);
  }
}

bool Exactness::holds(const Gemm& gemm, int64_t column) const {
  if (!finite_scales_) return nan_scale_;
  const double bias = bias_in_sum(gemm, column);
  return std::isnan(all_.sum + bias) || (exact_ && whole_sum_fits(gemm, all_, bias, scale_));
}

bool Exactness::whole_sum_fits(const Gemm& gemm, Terms all, double bias, double scale) {
  all.sum = std::isfinite(all.sum) ? all.sum : 0;
  if (bias != 0 && std::isfinite(bias)) all.add({bias, std::abs(bias), lowest_bit_of(bias)});
  if (all.magnitude == 0) return true;
  // A unit that is never emptied holds scaled terms and the bias, unless one scale can come last
  // and would not be exact inside it.
  const bool power_of_two = scale != 0 && lowest_bit_of(scale) == exponent_of(scale);
  const bool all_in_unit = !gemm.contract.promoted && !is_integer(gemm.a.codes.dtype()) &&
                           (power_of_two || gemm.a.groups > 1);
  const Format& partials = format_of(gemm.contract.partials);
  // A kernel may multiply each term by the result scale. Only a power of two has an exact
  // reciprocal.
  Terms scaled = all;
  if (gemm.result_scale_rounds()) {
    if (gemm.contract.divides) return false;
    scaled = {gemm.scaled(all.sum), gemm.scaled(all.magnitude),
              all.lowest_bit + lowest_bit_of(gemm.scaled(1))};
  }
  return scaled.fit(partials.fraction_bits + 1) && (!all_in_unit || all.fit(kUnitBits)) &&
         all.lowest_bit >= partials.min_exponent() &&
         (all.magnitude < pow2(partials.bias) || all.magnitude <= largest(gemm.contract.partials));
}

bool is_exact(const Gemm& gemm, int64_t row, int64_t column) {
  Exactness exactness;
  for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
    exactness.add(gemm, block_at(gemm, row, column, k));
  }
  return exactness.holds(gemm, column);
}

MinMax every_cut(const Gemm& gemm, const Unit& unit, int64_t row, int64_t column) {
  if (!std::isfinite(estimate(gemm, row, column).narrow)) return {-INFINITY, INFINITY};
  // Over all ways to cut the first i*kCut of K into runs: the least and the greatest sum, each run
  // widened by what underflow can take from it, and the greatest total of the runs' magnitudes.
  struct Prefix {
    double low = INFINITY, high = -INFINITY, magnitude = 0;
  };
  const double bias = bias_in_sum(gemm, column);
  std::vector<Prefix> prefixes(ceil_div(gemm.k(), kCut) + 1);
  prefixes[0] = {bias, bias, std::abs(bias)};
  for (int64_t begin = 0; begin < gemm.k(); begin += kCut) {
    const int64_t group = gemm.group_at(begin);
    const double sa = gemm.a.scale(row, group);
    const double sb = gemm.b.scale(column, group);
    const Prefix before = prefixes[begin / kCut];
    uint32_t c = 0;
    for (int64_t k = begin; k < std::min(begin + kPromotion, gemm.k()) && gemm.group_at(k) == group;
         k += kCut) {
      c = dot(unit, gemm.a.row(row, k), gemm.b.row(column, k), std::min(kCut, gemm.k() - k),
              Dtype::f32, c);
      const double sum = decode(Dtype::f32, c);
      const double run = sum * (sa * sb);
      const double underflow = (std::abs(sum) + 2 + std::abs(sa) + std::abs(sb)) * FLT_MIN;
      Prefix& after = prefixes[k / kCut + 1];
      after = {std::min(after.low, before.low + run - underflow),
               std::max(after.high, before.high + run + underflow),
               std::max(after.magnitude, before.magnitude + std::abs(run))};
    }
  }
  const Prefix& all = prefixes.back();
  const double error = f32_error(f32_roundings(gemm)) * all.magnitude;
  return {all.low - error, all.high + error};
}

}  // namespace fp8check
