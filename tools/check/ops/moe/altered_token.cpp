// Whether a token that is nearly its replay could come from another legal schedule. That would give
// some activations other codes, and on some data those too move few elements, or all alike.
#include <map>

#include "numerics/format_traits.h"
#include "ops/gemm/cpu_kernel.h"
#include "ops/moe/replay.h"

namespace fp8check {
namespace {

// No gain counts where other codes would give this many times more gain than other error.
constexpr double kMostGainPerResidual = 1.5;
// Elsewhere it must be this many times the RMS gain that they would give.
constexpr double kLeastDeviations = 6;

// The second product of one of a token's experts.
struct ExpertResult {
  Gemm gemm;
  double weight = 1;
  std::vector<double> sums{};
};

// w2[column, k], with its scale.
double weight_at(const Operand& w2, int64_t column, int64_t k) {
  return code_value(w2, column * w2.codes.shape()[1] + k) * w2.scale(column, k / kMoeBlock);
}

class ReplayedToken {
 public:
  ReplayedToken(const MoeReplay& replay, const MoeSchedule& schedule, int64_t token)
      : schedule_(schedule),
        layer_(with_tokens(replay.layer, {token})),
        got_(values_in(replay.out, token)),
        row_(replay_moe(layer_, schedule)),
        fit_(token_fit(dtype_, got_, row_)) {
    for (int64_t slot = 0; slot < layer_.ids.size(); ++slot) add_expert(slot);
    for (const MoeElement& element : row_) squares_ += element.out.value * element.out.value;
  }

  // Takes every activation to have its expected code, since alteration() allows for others by
  // itself. It does not allow for an atomic sum, or for other codes of x, which move all gates.
  // Nor does it for doubts as large as the token, as where its activations may underflow to zero.
  bool drop_doubts() {
    const std::vector<Quantizer>& variants = layer_.quantizers[0].variants;
    const Recipe& recipe = variants[schedule_[0].variant % variants.size()].recipe();
    if (layer_.roundings.sum != MoeRoundings::Sum::f32 || recipe.approximate > 0) return false;
    double doubts = 0;
    for (const MoeElement& element : row_) doubts += std::pow(element.out.radius(), 2);
    if (!(4 * doubts < squares_)) return false;
    for (MoeElement& element : row_) element.out = {element.out.value};
    fit_ = token_fit(dtype_, got_, row_);
    return true;
  }

  [[nodiscard]] std::optional<Alteration> alteration() const {
    if (!std::isfinite(squares_)) return std::nullopt;
    std::vector<uint32_t> codes;
    std::vector<Interval> unrounded;
    for (int64_t column = 0; column < std::ssize(row_); ++column) {
      codes.push_back(nearest_code(dtype_, got_[column]));
      unrounded.push_back(before_rounding(column));
    }
    std::optional<Alteration> found = alteration_of(dtype_, codes, unrounded, 2 * fit_.residual);
    if (!found) return found;
    if (found->columns.empty()) {
      return codes_explain(found->gain) || units_explain(found->gain) ? std::nullopt : found;
    }
    std::erase_if(found->columns, [&](int64_t column) {
      const Interval got = values_of_code(dtype_, codes[column]);
      const Interval& own = unrounded[column];
      return !is_isolated(column, std::max(got.low - own.high, own.low - got.high));
    });
    return found->columns.empty() ? std::nullopt : found;
  }

 private:
  void add_expert(int64_t slot) {
    Moe one = layer_;
    for (Tensor* choices : {&one.ids, &one.weights}) *choices = part_of(*choices, 1, slot, 1);
    one.roundings.sum = MoeRoundings::Sum::f32;
    replay_moe(one, schedule_, [&](const Gemm& gemm, std::span<const ProductSum> sums) {
      experts_.push_back({gemm, one.weights_first ? 1 : one.weights.value(0)});
      for (const ProductSum& sum : sums) experts_.back().sums.push_back(sum.range.value);
    });
  }

  // The least change can tip a rounding, so each of those after the second product may go any way.
  [[nodiscard]] Interval before_rounding(int64_t column) const {
    const Interval& rounded = row_[column].out;
    double sum = 0;
    double radius = rounded.radius() + ulp_at(dtype_, rounded.value) / 2;
    for (const ExpertResult& expert : experts_) {
      const double result = expert.sums[column];
      sum += result * expert.weight;
      if (layer_.roundings.weighted) radius += ulp_at(dtype_, result * expert.weight) / 2;
      if (layer_.roundings.unweighted) {
        radius += ulp_at(dtype_, result) / 2 * std::abs(expert.weight);
      }
    }
    return Interval{sum}.widened(0, radius);
  }

  // Whether any activation that moved this element so far would have moved many others.
  [[nodiscard]] bool is_isolated(int64_t column, double change) const {
    const auto hidden = static_cast<double>(row_.size());
    if (!(change > TokenFit::kLeastChange * std::sqrt(squares_ / hidden))) return false;
    const double many = hidden / 16 + 4 * static_cast<double>(fit_.outside);
    for (const ExpertResult& expert : experts_) {
      const Operand& w2 = expert.gemm.b;
      for (int64_t k = 0; k < expert.gemm.k(); ++k) {
        const double own = weight_at(w2, column, k);
        if (own == 0) continue;
        double moved = -1;  // the number of others that is to be expected
        for (int64_t other = 0; other < std::ssize(row_) && moved < many; ++other) {
          const Interval& x = row_[other].out;
          const double seen = std::abs(change / own * weight_at(w2, other, k)) - (x.high - x.low);
          moved += std::clamp(seen / ulp_at(dtype_, x.value), 0.0, 1.0);
        }
        if (!(moved >= many)) return false;
      }
    }
    return true;
  }

  // Small changes to an expert's activations, with independent signs, move the token partly along
  // itself and partly across. This is the ratio of those two parts. It is large if the token rests
  // on one activation, or if the columns of w2 are alike. Equal activations change together.
  [[nodiscard]] double gain_per_residual(const Gemm& gemm) const {
    std::vector<double> along(gemm.k());  // each column of w2, times the token
    std::vector<double> squares(gemm.k());
    for (int64_t column = 0; column < gemm.n(); ++column) {
      for (int64_t k = 0; k < gemm.k(); ++k) {
        const double weight = weight_at(gemm.b, column, k);
        along[k] += weight * row_[column].out.value;
        squares[k] += weight * weight;
      }
    }
    std::map<double, double> by_size;
    double whole = 0;
    for (int64_t k = 0; k < gemm.k(); ++k) {
      const double activation = code_value(gemm.a, k) * gemm.a.scale(0, k / kMoeBlock);
      by_size[std::abs(activation)] += activation * along[k];
      whole += activation * activation * squares[k];
    }
    double gain = 0;
    for (const auto& entry : by_size) gain += entry.second * entry.second / squares_;
    return gain == 0 ? 0 : gain < whole ? std::sqrt(gain / (whole - gain)) : INFINITY;
  }

  // Whether other codes for some activations could give this gain, and so small a residual.
  [[nodiscard]] bool codes_explain(double gain) const {
    const double residual = std::max(fit_.residual, ulp_at(dtype_, 1) / 4);  // roundings hide that
    return std::ranges::any_of(experts_, [&](const ExpertResult& expert) {
      const double ratio = gain_per_residual(expert.gemm);
      return ratio > kMostGainPerResidual ||
             std::abs(gain - 1) < kLeastDeviations * ratio * residual;
    });
  }

  // Whether another unit, cut or variant of the recipe has half as large a gain.
  [[nodiscard]] bool units_explain(double gain) const {
    std::vector<double> values;
    for (const MoeElement& element : row_) values.push_back(element.out.value);
    const auto changes = product_changes(layer_, {narrow_stand_in(), exact_stand_in()});
    return std::ranges::any_of(changes, [&](const auto& change) {
      MoeSchedule other = schedule_;
      std::ranges::for_each(other, change);
      const double own = token_fit(dtype_, values, replay_moe(layer_, other)).gain;
      return !(2 * std::abs(own - 1) < std::abs(gain - 1));
    });
  }

  const MoeSchedule& schedule_;
  Moe layer_;
  Dtype dtype_ = layer_.x.dtype();
  std::vector<double> got_;
  std::vector<MoeElement> row_;
  TokenFit fit_;
  std::vector<ExpertResult> experts_;
  double squares_ = 0;
};

}  // namespace

std::optional<Alteration> token_alteration(const MoeReplay& replay, const MoeSchedule& schedule,
                                           int64_t token) {
  ReplayedToken replayed(replay, schedule, token);
  const std::optional<Alteration> found = replayed.alteration();
  return !found && replayed.drop_doubts() ? replayed.alteration() : found;
}

}  // namespace fp8check
