#include "attention/bound.h"

#include <cfloat>
#include <cstring>
#include <deque>
#include <numbers>
#include <numeric>
#include <utility>

#include "fast/vectorised.h"
#include "gemm/bound.h"
#include "numerics/exp2.h"

namespace fp8check {
namespace {

constexpr double kF32Roundoff = 0x1p-24;
constexpr double kExpError = 0x1p-13;      // of a weight: a cubic polynomial is within it
constexpr double kRescaleError = 0x1p-21;  // an exp instruction, and two multiplications

// In powers of two below the maximum. A key this far down is faint. One that is kStale further down
// cannot be the reference for a key that is not faint, since the weight would overflow.
constexpr double kFaint = 30, kStale = 18;

// Logits less certain than this get no limit.
constexpr double kMostLogitError = 8;

double roundoff(Dtype dtype) { return ulp_at(dtype, 1) / 2; }

// The times that a unit can cut a chain of `length` products, of which `terms` are not zero: each
// product, and the c and the result of each step.
double cuts(int64_t length, int64_t terms) {
  return std::min(1.25 * static_cast<double>(length) + 2, 3 * static_cast<double>(terms));
}

// What these cuts lose in a unit that keeps `bits`, relative to the largest partial sum.
double unit_loss(int bits, double count) { return std::expm1(count * pow2(1 - bits)); }

// How wrong the weights of one kind of key can be, relative to themselves.
struct Errors {
  double drift;  // before the cast
  double cast;   // if the weight is within the format's range
  double sum;    // from the product with v to the output
};

// Whether a narrow unit loses no bit of any run of V, under equal weights that are never rescaled.
bool has_exact_runs(const Head& head, const HeadFacts& facts) {
  if (facts.largest_value == 0) return true;
  const double weight = head.contract().p_scale;
  if (head.contract().p_scale_rounding || round_to(head.contract().weights, weight) != weight)
    return false;
  const double product = weight * Aligned(head, head.attention().v.dtype())(facts.largest_value);
  return static_cast<double>(facts.most_in_a_run) * product <
         pow2(lowest_bit_of(weight) + facts.lowest_value_bit + kUnitBits);
}

// For `count` keys of a row, whose logits may each move by `logit_error`.
Errors errors_of(const Head& head, const HeadFacts& facts, const Logits& logits, int64_t count,
                 double logit_error) {
  const int64_t keys = std::ssize(logits.values);
  const AttentionContract& contract = head.contract();
  const auto rescales = static_cast<double>(std::min(keys / kLeastTile + 2, count) + 2);
  constexpr int64_t kTilesInARun = kPromotion / kLeastTile;
  const double drift = two_to(logit_error) * std::exp(kExpError + rescales * kRescaleError) - 1;

  // A faint FP8 weight is zero beside one that is not, and so is no term.
  const bool fp8 = is_fp8(contract.weights);
  const int64_t terms = std::min(facts.most_in_a_column, fp8 ? count : keys);
  double sum = unit_loss(24, cuts(keys, terms) + 4);
  if (fp8 && contract.promoted) {
    const double in_a_run = cuts(kPromotion, std::min(facts.most_in_a_run, count));
    if (!logits.flat || !has_exact_runs(head, facts)) {
      sum += unit_loss(kUnitBits, in_a_run + std::min<double>(rescales, kTilesInARun));
    }
  } else if (fp8) {
    sum += unit_loss(kUnitBits, cuts(keys, terms) + rescales);
  }
  if (contract.partials != Dtype::f32) sum += roundoff(contract.partials) * (1 + sum);
  return {drift, roundoff(contract.weights), sum};
}

// Whether the weights are spread over the steps of a cast, so that their errors are independent.
bool is_varied(const Logits& logits, const Weights& weights) {
  constexpr int kBins = 64;  // in a power of two
  const double* x = logits.values.data();
  const double* exact = weights.exact.data();
  std::vector<int32_t> places(logits.values.size());
  const auto [squares] = fast::fold_over(std::ssize(places), [=, to = places.data()](int64_t j) {
    to[j] = static_cast<int>(std::min(-x[j], double{kFaint}) * kBins) & (kBins - 1);
    return std::array{exact[j] * exact[j]};
  });
  std::array<double, kBins> bins{};
  for (size_t j = 0; j < places.size(); ++j) bins[places[j]] += exact[j];
  const double expected = squares + weights.total * weights.total / kBins;
  return std::inner_product(bins.begin(), bins.end(), bins.begin(), 0.0) <= 2 * expected;
}

int64_t count_from(const std::vector<double>& logits, double level) {
  const auto reaches = [=, x = logits.data()](int64_t j) {
    return std::array{x[j] >= level ? 1.0 : 0.0};
  };
  return static_cast<int64_t>(fast::fold_over(std::ssize(logits), reaches)[0]);
}

// A unit aligns a subnormal FP8 weight as if it were the least normal. Others have none: 0.
double aligned_to(double least_normal, double weight) {
  return std::max(weight, std::min(16 * weight, least_normal));
}

// The limits of any one key of a row. Each choice is by a level that its logit reaches or not, so
// that a loop over keys can be vectorised.
struct KeyLimits {
  struct OfOneKey {
    double least, most;  // in the denominator
    double radius;
    double faint;  // the most that the weight is before its cast, if the key is faint
  };

  Errors strong, faint;
  double strong_level;
  double near_level, near_level_in_product;  // from which a weight is near a value of the format
  double snap_level, snapped;                // and from which it snaps to one, moving by this share
  double underflow, underflow_in_product, least_normal;

  [[nodiscard]] OfOneKey of(double x, double weight) const {
    const double drift = x < strong_level ? faint.drift : strong.drift;
    const double sum = x < strong_level ? faint.sum : strong.sum;
    const double most = weight * (1 + drift);
    const auto cast_from = [&](double level, double lost) {
      const double any = std::max(faint.cast * most, std::min(most, lost * (1 + faint.drift)));
      return x >= level ? strong.cast * most : any;
    };
    const double cast = cast_from(near_level, underflow);
    const double in_product = cast_from(near_level_in_product, underflow_in_product);
    const double least = std::max(weight / (1 + drift) - cast, 0.0);
    const double radius = weight * drift + in_product +
                          sum * std::max(most + in_product, aligned_to(least_normal, most));

    const double either = std::max(snapped, strong.drift);  // the denominator may sum the casts
    const double snapped_radius =
        weight * snapped + strong.sum * aligned_to(least_normal, weight * (1 + snapped));
    const bool snaps = x >= snap_level;
    return {snaps ? weight * (1 - either) : least, snaps ? weight * (1 + either) : most + cast,
            snaps ? snapped_radius : radius, x < std::min(strong_level, snap_level) ? most : 0};
  }
};

// What can happen to one row's weights, in the steps that fill in a Weights.
class WeightLimits {
 public:
  WeightLimits(const Head& head, const HeadFacts& facts, const Logits& logits, double tile_spread,
               double total)
      : contract_(head.contract()),
        logits_(logits),
        x_(logits.values),
        fp8_(is_fp8(contract_.weights)),
        faint_level_(logits.faint_level()),
        strong_count_(count_from(x_, faint_level_)),
        between_(logits.keys_between_maxima()) {
    // An error in a lone strong key's q.k is shared by the denominator, and so moves the others.
    const bool one_hot = strong_count_ == 1;
    const double strong_error = one_hot ? logits.scale_error : logits.error();
    strong_ = errors_of(head, facts, logits, strong_count_, strong_error);
    faint_ = errors_of(head, facts, logits, std::ssize(x_), 2 * logits.error());
    if (fp8_) faint_.sum += 1;

    // Where logits differ by integers, a weight is near p_scale * 2^n whichever is the reference.
    const double p_scale = contract_.p_scale;
    const double cast_p_scale = round_to(contract_.weights, p_scale);
    const double spread =
        one_hot || !between_.empty() ? 2 * strong_error : logits.spread() + tile_spread;
    rounding_ = contract_.p_scale_rounding.value_or(std::abs(cast_p_scale / p_scale - 1));
    const double off = (1 + rounding_) * two_to(spread) * (1 + kExpError);
    strong_.cast = std::min(off - 1, faint_.cast);

    // An FP8 cast then gives p_scale * 2^n itself, so the exponential's error is gone.
    snaps_ = fp8_ && !contract_.p_scale_per_tile && cast_p_scale == p_scale && between_.empty() &&
             off - 1 < faint_.cast / 4;
    if (snaps_ && !one_hot) residues_ = logits.residues();
    snapped_drift_ = (1 + strong_.drift) / std::exp(kExpError);

    const double least_step = ulp_at(contract_.weights, 0);
    const int lowest_bit = contract_.p_scale_rounding
                               ? exponent_of(ulp_at(contract_.weights, p_scale))
                               : lowest_bit_of(cast_p_scale);
    lowest_level_ = exponent_of(least_step) - lowest_bit - 0.5;
    underflow_ = std::max(least_step / 2 / p_scale, 2.0 * FLT_MIN);
    least_normal_ =
        pow2(format_of(contract_.weights).min_exponent()) / p_scale * (1 + faint_.drift);
    // 16-bit weights may be divided by their sum before the cast. Two may then stay near values.
    const double miss = !fp8_ && strong_count_ == 2 ? miss_of_a_pair(total) : 1;
    const bool stays_near = miss < kExpError;
    if (stays_near) strong_.cast = std::min(off * (1 + miss) * (1 + kExpError) - 1, faint_.cast);
    normalized_ = !fp8_ && !one_hot && !stays_near;
    underflow_in_product_ = fp8_ ? underflow_ : underflow_ * p_scale * total;
  }

  // Sets the radii and the denominator's interval. Returns the relative error of summing that.
  double bound_each(Weights& weights) const {
    const auto terms = [limits = key_limits(), x = x_.data(), exact = weights.exact.data(),
                        radii = weights.radii.data()](int64_t j) {
      const KeyLimits::OfOneKey key = limits.of(x[j], exact[j]);
      radii[j] = key.radius;
      return std::array{key.least, key.most, key.faint};
    };
    const auto [least_total, most_total, faint_total] = fast::fold_over(std::ssize(x_), terms);
    // An addition loses at most one rounding, and at most its smaller term.
    const double in_total =
        unit_loss(25, static_cast<double>(strong_count_) + 4) + 2 * faint_total / weights.total;
    weights.least_total = least_total * std::max(1 - in_total, 0.0);
    weights.most_total = most_total * (1 + in_total);
    return in_total;
  }

  // A pinned key alone in a ragged tile is its own reference, so its exact weight stays legal.
  void pin(Weights& weights) const {
    if (contract_.p_scale_rounding) return;  // no cast is known
    const double leeway = logits_.leeway();
    const Dtype narrow = fp8_ ? contract_.weights : Dtype::e4m3fn;
    for (const int64_t j : between_) {
      const double weight = weights.exact[j];
      const auto cast = [&](double factor) {
        const double scaled = weight * factor * contract_.p_scale;
        return decode(narrow, encode(narrow, scaled, Rounding::nearest_even, Overflow::saturate)) /
               contract_.p_scale;
      };
      const double low = std::min(cast(1 / leeway), weight * (1 - strong_.cast));
      const double high = std::max(cast(leeway), weight * (1 + strong_.cast));
      const double radius = (high - low) / 2 + high * strong_.drift +
                            strong_.sum * std::max(high * (1 + strong_.drift), least_normal_);
      const bool tighter = fp8_ && x_[j] >= faint_level_ && radius < weights.radii[j];
      if (tighter) weights.radii[j] = radius;
      weights.pinned.push_back({j, tighter ? (low + high) / 2 - weight : 0, cast(1) - weight});
    }
  }

  // A snapped weight has the residue of its reference, so it moves one way from the lowest or the
  // highest. That is worth its cost in a row of a few keys.
  void centre(Weights& weights) const {
    if (strong_count_ > kLeastTile || residues_.second - residues_.first < 8 * kExpError) return;
    for (int64_t j = 0; j < std::ssize(x_); ++j) {
      if (!snaps(j)) continue;
      const double low = two_to(nearest_integer(x_[j]) + residues_.first) / snapped_drift_;
      const double high = two_to(nearest_integer(x_[j]) + residues_.second) * snapped_drift_;
      weights.radii[j] = (high - low) / 2 + strong_.sum * aligned(high);
      weights.pinned.push_back({j, (low + high) / 2 - weights.exact[j], 0});
    }
  }

  void add_statistics(Weights& weights, double in_total) const {
    if (strong_.cast < faint_.cast || contract_.scores != Dtype::f32 ||
        !is_varied(logits_, weights))
      return;
    // Weights that underflow all err one way. The strongest keys may have small values, so the
    // share that is lost is taken of the others.
    const double logit_noise = strong_.drift / 8;
    std::vector<double> variances(x_.size());
    const auto terms = [logit_noise, roundoff = faint_.cast, underflow = underflow_in_product_,
                        exact = weights.exact.data(), to = variances.data()](int64_t j) {
      const double weight = exact[j];
      const double cast = std::max(roundoff * weight, std::min(weight, underflow));
      to[j] = cast * cast * (1.0 / 3) + logit_noise * logit_noise * weight * weight;
      return std::array{weight < underflow ? weight : 0, weight < 0.5 ? weight : 0};
    };
    const auto [lost, lesser] = fast::fold_over(std::ssize(x_), terms);
    // Errors are not independent if over 5% of the weight of the lesser keys can underflow.
    if (lost > lesser / 20) return;
    weights.variances = std::move(variances);
    weights.gain =
        faint_.cast / 4 + strong_.sum / 2 + logit_noise + in_total + (lost > 0 ? lost / lesser : 0);
    // Every reference's weight is p_scale itself, and a few references hold most of a short row.
    weights.gain += rounding_ * std::min(4 / weights.total, 1.0);
    if (contract_.partials != Dtype::f32) weights.gain += roundoff(contract_.partials) / 2;
    if (contract_.late_v_scale) weights.gain += roundoff(contract_.out) / 2;
  }

 private:
  // How far p_scale / total is from a value of the format, and how far faint keys can move it.
  [[nodiscard]] double miss_of_a_pair(double total) const {
    double level = 0;
    for (const double x : x_) level = x >= faint_level_ ? std::min(level, x) : level;
    const double quotient = contract_.p_scale / total;
    return std::abs(round_to(contract_.weights, quotient) / quotient - 1) +
           std::abs((total - 1) / two_to(level) - 1) * two_to(4 * logits_.error());
  }

  [[nodiscard]] bool snaps(size_t key) const { return snaps_ && x_[key] >= lowest_level_; }

  [[nodiscard]] double aligned(double weight) const {
    return aligned_to(fp8_ ? least_normal_ : 0, weight);
  }

  [[nodiscard]] KeyLimits key_limits() const {
    constexpr double kNever = INFINITY;
    const double near = !(strong_.cast < faint_.cast) ? kNever
                        : between_.empty()            ? std::max(faint_level_, lowest_level_)
                                                      : std::max(lowest_level_, 0.0);
    return {.strong = strong_,
            .faint = faint_,
            .strong_level = faint_level_,
            .near_level = near,
            .near_level_in_product = normalized_ ? kNever : near,
            .snap_level = snaps_ ? lowest_level_ : kNever,
            .snapped = two_to(residues_.second - residues_.first) * snapped_drift_ - 1,
            .underflow = underflow_,
            .underflow_in_product = underflow_in_product_,
            .least_normal = fp8_ ? least_normal_ : 0};
  }

  const AttentionContract& contract_;
  const Logits& logits_;
  const std::vector<double>& x_;
  bool fp8_, normalized_ = false, snaps_ = false;
  double faint_level_;
  int64_t strong_count_;
  std::vector<int64_t> between_;
  Errors strong_{}, faint_{};  // faint_.cast is the format's unit roundoff
  double rounding_ = 0;        // the share by which its cast moves p_scale
  double lowest_level_ = 0;    // of a logit whose p_scale * 2^n is a value of the format
  double underflow_ = 0, underflow_in_product_ = 0, least_normal_ = 0;  // as weights
  std::pair<double, double> residues_{};  // of any reference, if the weights snap
  double snapped_drift_ = 1;              // a factor
};

// Takes in a kernel that rounds its output to `out` before it multiplies that by `scale` in f32.
// Each of those steps is monotonic, so the ends of the interval give its least and its most.
void allow_late_scale(AttentionEstimate& element, Dtype out, double scale) {
  if (scale == 0 || !std::isfinite(scale)) return;
  const double low = element.low;
  const double high = element.high;
  for (const double end : {low, high}) {
    const double product = round_to(out, end / scale) * scale;
    const double in_f32 = round_to(Dtype::f32, product);
    element.low = std::min({element.low, product, in_f32});
    element.high = std::max({element.high, product, in_f32});
  }
  element.slack += ulp_at(out, std::max(-low, high) / scale) / 2 * std::abs(scale);
  // std::hypot would make the wheel need glibc 2.35.
  const double least = ulp_at(out, 0) / 2 * scale;
  if (element.noise > 0) element.noise = std::sqrt(element.noise * element.noise + least * least);
}

}  // namespace

HeadFacts::HeadFacts(const Head& head)
    : column_peaks(head.attention().d()),
      column_lowest_bits(column_peaks.size(), kNoBit),
      lowest_value_bit(kNoBit),
      non_finite(head.attention().value_d()) {
  study_keys(head);
  study_values(head);
}

void HeadFacts::study_keys(const Head& head) {
  const Aligned weight(head, head.attention().k.dtype());
  Head::CodeValues magnitudes{};
  std::array<int, 256> lowest_bits{};
  for (size_t code = 0; code < magnitudes.size(); ++code) {
    magnitudes[code] = weight(head.key_table()[code]);
    lowest_bits[code] = magnitudes[code] == 0 ? kNoBit : lowest_bit_of(head.key_table()[code]);
  }
  const size_t size = column_peaks.size();
  std::vector<uint8_t> spare(2 * size);
  const uint8_t* before = nullptr;
  double most_squares = 0;
  for (int64_t j = 0; j < head.keys(); ++j) {
    const uint8_t* codes = head.key_codes(j, spare.data() + j % 2 * size);
    const uint8_t* last = std::exchange(before, codes);
    if (last != nullptr && std::equal(codes, codes + size, last)) continue;
    double squares = 0;
    int64_t count = 0;
    double* peaks = column_peaks.data();
    int* bits = column_lowest_bits.data();
    for (size_t d = 0; d < size; ++d) {
      const uint8_t code = codes[d];
      const double magnitude = magnitudes[code];
      // Few keys change a column's figures.
      if (magnitude > peaks[d]) peaks[d] = magnitude;
      if (lowest_bits[code] < bits[d]) bits[d] = lowest_bits[code];
      squares += magnitude * magnitude;
      count += lowest_bits[code] != kNoBit ? 1 : 0;
    }
    most_squares = std::max(most_squares, squares);
    most_in_a_key = std::max(most_in_a_key, count);
  }
  longest_key = std::sqrt(most_squares);
}

// Most probes' values are zero, and cost next to nothing here.
void HeadFacts::study_values(const Head& head) {
  constexpr int64_t kWord = sizeof(uint64_t);
  const Head::CodeValues& table = head.value_table();
  const int64_t size = head.attention().value_d();
  std::vector<uint8_t> spare(size);
  std::vector<int64_t> in_column(size);
  std::vector<int64_t> in_run(size);
  std::deque<std::pair<int64_t, int64_t>> run;  // the key and column of each non-zero element
  for (int64_t j = 0; j < head.keys(); ++j) {
    for (; !run.empty() && run.front().first <= j - kPromotion; run.pop_front())
      --in_run[run.front().second];
    const uint8_t* codes = head.value_codes(j, spare.data());
    for (int64_t first = 0; first < size; first += kWord) {
      uint64_t word = 1;
      if (first + kWord <= size) std::memcpy(&word, codes + first, kWord);
      if (word == 0 && table[0] == 0) continue;
      for (int64_t d = first; d < std::min(first + kWord, size); ++d) {
        const double value = table[codes[d]];
        if (value == 0) continue;
        if (std::isfinite(value)) {
          largest_value = std::max(largest_value, std::abs(value));
          lowest_value_bit = std::min(lowest_value_bit, lowest_bit_of(value));
        } else {
          non_finite[d].push_back(j);
        }
        run.emplace_back(j, d);
        most_in_a_run = std::max(most_in_a_run, ++in_run[d]);
        most_in_a_column = std::max(most_in_a_column, ++in_column[d]);
      }
    }
  }
}

Logits::Logits(const Head& head, const HeadFacts& facts, const Query& query,
               std::span<const double> dots, bool any_unit)
    : values(dots.size()) {
  const bool rounded = head.contract().scores != Dtype::f32;
  const double factor = query.scale * std::numbers::log2e;
  double* x = values.data();
  if (rounded) {
    std::ranges::transform(dots, x, [&](double dot) { return head.logit(query, dot); });
  } else {
    fast::for_each_index(std::ssize(dots), [=](int64_t j) { x[j] = dots[j] * factor; });
  }
  const auto [top, depth, largest_dot, nans] = fast::fold_over(
      std::ssize(dots),
      [=](int64_t j) {
        return std::array{x[j], -x[j], std::abs(dots[j]), std::isnan(x[j]) ? 1.0 : 0.0};
      },
      -INFINITY, [](double most, double term) { return most < term ? term : most; });
  nan = nans > 0;
  finite = !nan && (dots.empty() || std::isfinite(top + depth));
  if (!finite || dots.empty()) return;
  fast::for_each_index(std::ssize(dots), [x, shift = top](int64_t j) { x[j] -= shift; });
  scale_error = 24 * kF32Roundoff * (std::max(top, depth) + 32);

  // Three limits on the sum of |q|*|k|, for any key.
  const Attention& attention = head.attention();
  const Aligned weight(head, attention.q.dtype());
  double by_columns = 0;
  double largest_product = 0;
  double squares = 0;
  int64_t terms = 0;
  int lowest_bit = kNoBit;
  for (int64_t d = 0; d < attention.d(); ++d) {
    const double q = weight(query.values[d]);
    if (q * facts.column_peaks[d] == 0) continue;
    by_columns += q * facts.column_peaks[d];
    largest_product = std::max(largest_product, q * facts.column_peaks[d]);
    squares += q * q;
    ++terms;
    lowest_bit = std::min(lowest_bit, lowest_bit_of(query.values[d]) + facts.column_lowest_bits[d]);
  }
  flat = terms == 0;
  terms = std::min(terms, facts.most_in_a_key);
  const double magnitude = std::min({by_columns, static_cast<double>(terms) * largest_product,
                                     std::sqrt(squares) * facts.longest_key});
  const double reach = (magnitude + largest_dot) / 2;

  inexact_if_narrow =
      any_unit && attention.has_fp8_logits() && terms > 1 && reach >= pow2(lowest_bit + kUnitBits);
  const double count = cuts(attention.d(), terms);
  const double lost =
      reach * (unit_loss(24, count + 4) + (inexact_if_narrow ? unit_loss(kUnitBits, count) : 0));
  dot_error = rounded ? 0 : lost * std::abs(factor);
  for (size_t j = 0; j < dots.size() && rounded; ++j) {
    dot_error = std::max(
        dot_error, std::abs(head.logit(query, dots[j] + lost) - head.logit(query, dots[j] - lost)));
  }
}

std::pair<double, double> Logits::residues() const {
  const auto residue = [x = values.data(), level = -(kFaint + kStale) - 2 * error()](int64_t j) {
    const double rest = x[j] - nearest_integer(x[j]);
    const double counted = x[j] < level ? 0 : rest;
    return std::array{-counted, counted};
  };
  const auto [below, above] =
      fast::fold_over(std::ssize(values), residue, 0,
                      [](double most, double term) { return most < term ? term : most; });
  return {-below, above};
}

double Logits::spread() const {
  const auto [low, high] = residues();
  return finite ? std::min(high - low + 2 * error(), 0.5) : 0.5;
}

std::vector<int64_t> Logits::keys_between_maxima() const {
  const std::vector<double>& x = values;
  if (std::ssize(x) < kLeastTile || x.front() != 0 || x.back() != 0) return {};
  std::vector<int64_t> keys;
  for (int64_t j = 1; j < std::ssize(x); ++j) {
    if (x[j] != 0 && x[j - 1] != 0) return {};
    if (x[j] != 0) keys.push_back(j);
  }
  return keys;
}

double Logits::leeway() const { return two_to(2 * error()) * (1 + kExpError); }

double Logits::faint_level() const { return -kFaint - 2 * error(); }

Weights::Weights(const Head& head, const HeadFacts& facts, const Logits& logits, double tile_spread)
    : exact(logits.values.size()),
      radii(exact.size()),
      inexact_if_narrow(logits.inexact_if_narrow) {
  bounded = logits.finite && logits.error() < kMostLogitError;
  if (!logits.finite) total = logits.nan ? NAN : 1;
  if (!logits.finite || exact.empty()) return;
  total =
      fast::fold_over(std::ssize(exact), [x = logits.values.data(), to = exact.data()](int64_t j) {
        return std::array{to[j] = two_to(x[j])};
      })[0];
  if (!bounded) return;
  const WeightLimits limits(head, facts, logits, tile_spread, total);
  const double in_total = limits.bound_each(*this);
  limits.pin(*this);
  limits.centre(*this);
  limits.add_statistics(*this, in_total);
}

RowEstimate finish_row(const Head& head, const HeadFacts& facts, const Query& query,
                       const Weights& weights, std::span<const WeightedSums> sums) {
  RowEstimate row{std::vector<AttentionEstimate>(sums.size()), weights.gain,
                  weights.inexact_if_narrow};
  struct Moves {
    double shift = 0, width = 0, cast = 0;
  };
  std::vector<Moves> pinned(sums.size());
  std::vector<double> v(sums.size());
  for (const Weights::Pinned& key : weights.pinned) {
    head.value(query.keys.begin + key.key, v.data());
    for (size_t d = 0; d < v.size(); ++d) {
      if (v[d] == 0 || !std::isfinite(v[d])) continue;
      pinned[d] = {pinned[d].shift + key.shift * v[d], pinned[d].width + std::abs(key.shift * v[d]),
                   pinned[d].cast + key.cast * v[d]};
    }
  }

  const AttentionContract& contract = head.contract();
  const double scale = head.v_scale();
  // Any f32 operation may flush a subnormal, before v_scale is applied or after.
  double underflow = static_cast<double>(std::min(facts.most_in_a_column, query.keys.size()) + 2) *
                     FLT_MIN * (1 + std::abs(scale)) * std::max(1.0, 1 / contract.p_scale);
  if (contract.partials != Dtype::f32) {
    const double later = contract.late_v_scale ? std::max(std::abs(scale), 1.0) : 1;
    underflow += ulp_at(contract.partials, 0) * later;
  }
  for (size_t d = 0; d < sums.size(); ++d) {
    AttentionEstimate& element = row.elements[d];
    const std::vector<int64_t>& hazards = facts.non_finite[d];
    element.may_be_nan = !hazards.empty();
    if (query.keys.size() == 0) continue;
    const auto next = std::lower_bound(hazards.begin(), hazards.end(), query.keys.begin);
    const bool sees_hazard = next != hazards.end() && *next < query.keys.end;
    element.exact = sees_hazard ? NAN : sums[d].exact * scale / weights.total;

    const double middle = (sums[d].exact + pinned[d].shift) * scale;
    const double radius = sums[d].radius * std::abs(scale);
    // The radius is at least 2^-13 of the sum of magnitudes, and a stale maximum adds 2^kStale.
    const bool overflows = radius * std::max(contract.p_scale, pow2(kStale)) > FLT_MAX * kExpError;
    element.low = -INFINITY;
    element.high = INFINITY;
    if (!weights.bounded || !(weights.least_total > 0) || overflows) continue;
    const double low = middle - radius;
    const double high = middle + radius;
    element.low = low / (low < 0 ? weights.least_total : weights.most_total) - underflow;
    element.high = high / (high > 0 ? weights.least_total : weights.most_total) + underflow;
    element.cast = pinned[d].cast * scale / weights.total;
    element.slack =
        (element.high - element.low) / 2 - pinned[d].width * std::abs(scale) / weights.total;
    if (weights.gain > 0) {
      element.noise = std::sqrt(sums[d].variance) * std::abs(scale) / weights.total;
    }
    if (contract.late_v_scale) allow_late_scale(element, contract.out, scale);
  }
  return row;
}

RowEstimate estimate(const Head& head, const HeadFacts& facts, const Query& query,
                     const Logits& logits, double tile_spread) {
  const Weights weights(head, facts, logits, tile_spread);
  const Aligned weight(head, head.attention().v.dtype());
  std::vector<WeightedSums> sums(head.attention().value_d());
  std::vector<double> v(sums.size());
  for (int64_t j = 0; j < query.keys.size(); ++j) {
    head.value(query.keys.begin + j, v.data());
    for (size_t d = 0; d < v.size(); ++d) {
      if (!std::isfinite(v[d])) continue;
      sums[d].exact += weights.exact[j] * v[d];
      sums[d].radius += weights.radii[j] * weight(v[d]);
      if (!weights.variances.empty()) sums[d].variance += weights.variances[j] * v[d] * v[d];
    }
  }
  return finish_row(head, facts, query, weights, sums);
}

}  // namespace fp8check
