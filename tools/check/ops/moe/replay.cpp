#include "ops/moe/replay.h"

#include <utility>

#include "core/recipe_keys.h"
#include "core/repeated_rows.h"
#include "fast/gemm.h"
#include "judge/comparison.h"

namespace fp8check {
namespace {

// The RMS radius of a token's intervals, over its own RMS, up to which they say something. An
// atomic sum of eight terms takes half of this, and a doubt in the first quantizer far more.
constexpr double kMostDoubt = 1.0 / 16;

std::vector<ProductSum> replayed_sums(const Gemm& gemm, const Schedule& schedule) {
  std::vector<ProductSum> sums(gemm.m() * gemm.n(), {{0}});
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    const std::vector<float> part = fast::replay(gemm, schedule, tile);
    for (int64_t i = 0; i < tile.size(); ++i) {
      sums[(tile.row + i / tile.columns) * gemm.n() + tile.column + i % tile.columns] = {{part[i]}};
    }
  });
  return sums;
}

}  // namespace

std::vector<MoeElement> replay_moe(
    Moe layer, const MoeSchedule& schedule,
    const std::function<void(const Gemm&, std::span<const ProductSum>)>& watch) {
  layer.steps_in_f32 = true;
  for (size_t i = 0; i < schedule.size(); ++i) {
    std::vector<Quantizer>& variants = layer.quantizers[i].variants;
    variants = {variants[schedule[i].variant % variants.size()]};
  }
  const Multiply first = [&](const Gemm& gemm) {
    return replayed_sums(gemm, schedule[0].schedule);
  };
  const Multiply second = [&](const Gemm& gemm) {
    std::vector<ProductSum> sums = replayed_sums(gemm, schedule[1].schedule);
    if (watch) watch(gemm, sums);
    return sums;
  };
  return moe(layer, {first, second});
}

TokenFit token_fit(Dtype dtype, std::span<const double> got, std::span<const MoeElement> replayed) {
  TokenFit fit{.elements = std::ssize(got)};
  double squares = 0, along = 0, errors = 0, doubt = 0;  // each summed over the finite elements
  for (size_t k = 0; k < got.size(); ++k) {
    const Interval& x = replayed[k].out;
    const double error = got[k] - x.value;
    if (got[k] != x.value && !(std::isnan(got[k]) && std::isnan(x.value))) {
      ++fit.unlike;
      fit.outside += codes_of(dtype, x).contains(dtype, nearest_code(dtype, got[k])) ? 0 : 1;
    }
    if (!std::isfinite(error)) continue;
    fit.farthest = std::max(fit.farthest, std::abs(error));
    squares += x.value * x.value;
    along += error * x.value;
    errors += error * error;
    doubt += x.radius() * x.radius();
  }
  fit.is_tight = doubt <= squares * kMostDoubt * kMostDoubt;
  if (squares == 0) return fit;
  fit.farthest /= std::sqrt(squares / static_cast<double>(got.size()));
  fit.gain = 1 + along / squares;
  fit.residual = std::sqrt(std::max(errors - along * along / squares, 0.0) / squares);
  return fit;
}

MoeReplay::MoeReplay(const Case& judged)
    : layer(layer_of(judged)),
      out(judged.tensors.at("out")),
      units(units_of(moe_product_contract(judged))) {
  std::erase_if(units, [](const Unit& unit) { return unit.evidence == Evidence::assumed; });
  for (MoeQuantizer& quantizer : layer.quantizers) {
    for (const Quantizer& variant : std::exchange(quantizer.variants, {})) {
      for (const Recipe& way : with_exact_divisions(variant.recipe(), modelled_divider(judged))) {
        quantizer.variants.push_back(variant.with(way));
      }
    }
  }
}

std::vector<MoeElement> MoeReplay::elements(const MoeSchedule& schedule,
                                            const std::vector<int64_t>& tokens) const {
  return replay_moe(with_tokens(layer, tokens), schedule);
}

// An atomic sum gives equal tokens different outputs, and they are replayed once.
std::vector<TokenFit> MoeReplay::fits(const MoeSchedule& schedule,
                                      const std::vector<int64_t>& tokens) const {
  const Moe chosen = with_tokens(layer, tokens);
  const EqualRows equal(token_inputs(chosen));
  const std::vector<MoeElement> rows = replay_moe(with_tokens(chosen, equal.firsts), schedule);
  const int64_t hidden = out.shape()[1];
  std::vector<TokenFit> all(tokens.size());
  fast::parallel_for(std::ssize(tokens), [&](int64_t i) {
    all[i] = token_fit(out.dtype(), values_in(out, tokens[i]),
                       std::span(rows).subspan(equal.set_of[i] * hidden, hidden));
  });
  return all;
}

}  // namespace fp8check
