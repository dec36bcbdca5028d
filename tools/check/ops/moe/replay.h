// Replaying a mixture of experts through both of its products. The search does not try split-K, or
// instructions that apply the scales themselves. A kernel's instruction may depend on its tile.
// With fewer than 64 rows, vLLM's swaps the operands and still uses wgmma if the tile has at least
// 64 columns. With 32 columns, it uses mma.sync on f16.
#pragma once

#include "gemm/schedule.h"
#include "judge/alteration.h"
#include "ops/moe/operation.h"

namespace fp8check {

// How a kernel computes one of the two products.
struct MoeProduct {
  Schedule schedule;
  size_t variant = 0;  // of the recipe that quantizes its input

  bool operator==(const MoeProduct&) const = default;
};
using MoeSchedule = std::array<MoeProduct, 2>;

// How a token's output compares with a replay. Errors are shares of the token's RMS.
struct TokenFit {
  // A changed element counts from here on. Legal units are about ten times closer to each other.
  static constexpr double kLeastChange = 0x1p-8;

  int64_t elements = 0;
  int64_t unlike = 0;    // their expected values
  int64_t outside = 0;   // of their intervals
  bool is_tight = true;  // those are narrow enough to tell schedules apart
  double farthest = 0;   // of the errors
  double gain = 1;       // by least squares
  double residual = 0;   // the RMS error that is left after that gain

  [[nodiscard]] bool fits() const { return unlike == 0 || (outside == 0 && is_tight); }
  [[nodiscard]] bool may_have_gain() const { return std::abs(gain - 1) > 2 * residual; }
  [[nodiscard]] bool may_be_altered() const {
    const auto are_few = [&](int64_t n) { return n > 0 && n * kLeastAlteredColumns <= elements; };
    return may_have_gain() || (farthest > kLeastChange && (are_few(unlike) || are_few(outside)));
  }
};

// A kernel's output, and what it takes to replay it.
struct MoeReplay {
  explicit MoeReplay(const Case& judged);

  Moe layer;  // where the arch has a model of a recipe's division, each variant has one quotient
  Tensor out;
  std::vector<Unit> units;  // the arch's that have a model, the default first; there may be none

  // A row of H for each token. Its intervals hold only what the contract leaves in doubt.
  [[nodiscard]] std::vector<MoeElement> elements(const MoeSchedule& schedule,
                                                 const std::vector<int64_t>& tokens) const;
  [[nodiscard]] std::vector<TokenFit> fits(const MoeSchedule& schedule,
                                           const std::vector<int64_t>& tokens) const;
};

// The output of a layer under a schedule. `watch` sees each second product with its sums.
std::vector<MoeElement> replay_moe(
    Moe layer, const MoeSchedule& schedule,
    const std::function<void(const Gemm&, std::span<const ProductSum>)>& watch = {});

TokenFit token_fit(Dtype dtype, std::span<const double> got, std::span<const MoeElement> replayed);

// Each way to change one choice of a product, the likeliest first.
std::vector<std::function<void(MoeProduct&)>> product_changes(const Moe& layer,
                                                              const std::vector<Unit>& units);

struct MoeFit {
  MoeSchedule schedule;
  std::vector<TokenFit> tokens{};  // the search may give up before the last one
  std::string description{};
};

// The schedule that fits the most of these tokens, or else comes closest.
MoeFit search_moe(const MoeReplay& replay, const std::vector<int64_t>& tokens);

// How a token differs from its replay, if no other legal schedule would make it differ so.
std::optional<Alteration> token_alteration(const MoeReplay& replay, const MoeSchedule& schedule,
                                           int64_t token);

}  // namespace fp8check
