#include "layer/moe.h"

#include "fast/gemm.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// The share of a worst-case limit that counts as noise. Real units lose less than that.
constexpr double kLikelyShare = 0.125;

// Rows in groups of 128, quantized as the reference does it.
struct Quantized {
  Operand operand;
  std::vector<double> doubt;   // how far another legal code * scale can be from the reference's
  std::vector<double> likely;  // the part of that which counts as noise

  Quantized(const Moe& layer, std::span<const Interval> values, int64_t k)
      : operand{Tensor(layer.quantizers.front().out(), {std::ssize(values) / k, k}),
                std::vector<float>(values.size() / kMoeBlock), 1, k / kMoeBlock},
        doubt(values.size()),
        likely(values.size()) {
    fast::parallel_for(std::ssize(operand.scales), [&](int64_t group) {
      add_group(layer, values.subspan(group * kMoeBlock, kMoeBlock), group);
    });
  }

 private:
  void add_group(const Moe& layer, std::span<const Interval> values, int64_t group) {
    const AmaxInterval amax(values);
    const Quantizer& usual = layer.quantizers.front();
    const Dtype out = usual.out();
    const Scaling expected = usual.scaling(amax.value);
    operand.scales[group] = expected.scale;
    std::vector<Scaling> scalings{expected};
    for (const Quantizer& variant : layer.quantizers) {
      for (const Scaling& other : scalings_within(variant, amax, layer.x.dtype())) {
        if (other.scale != expected.scale || other.operand != expected.operand) {
          scalings.push_back(other);
        }
      }
    }
    const bool finite = !amax.open && !amax.high.nan && std::isfinite(amax.high.value);
    for (int64_t j = 0, i = group * kMoeBlock; j < kMoeBlock; ++j, ++i) {
      const LegalCodes codes = codes_within(usual, values[j], scalings);
      const double code = decode(out, codes.expected);
      operand.codes.set_code(i, codes.expected);
      const Interval legal{code, decode(out, codes.low), decode(out, codes.high)};
      for (const Scaling& scaling : scalings) {
        const Interval real = legal * Interval{scaling.scale};
        doubt[i] =
            std::max(doubt[i], Interval{code * expected.scale, real.low, real.high}.radius());
      }
      if (!finite || codes.nan || std::isnan(code)) doubt[i] = INFINITY;
      likely[i] = std::min(doubt[i],
                           ulp_at(out, code) * expected.scale + kLikelyShare * values[j].radius());
    }
  }
};

// quantize(rows) * weights', where each row is then multiplied by its factor and rounded to T.
std::vector<MoeElement> project(const Moe& layer, std::span<const Interval> rows,
                                const Operand& weights, const std::vector<double>& factors,
                                const Multiply& multiply) {
  const int64_t n = weights.codes.shape()[0];
  const int64_t k = weights.codes.shape()[1];
  const Quantized a(layer, rows, k);
  const Gemm gemm{a.operand, weights, kMoeBlock, {}, {Dtype::f32}};
  const std::vector<ProductSum> sums = multiply(gemm);
  std::vector<std::vector<int64_t>> doubtful(factors.size());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (a.doubt[i] != 0) doubtful[i / k].push_back(i % k);
  }
  const bool any = std::ranges::any_of(doubtful, [](const auto& row) { return !row.empty(); });

  std::vector<MoeElement> outputs(sums.size(), {{0}, 0});
  fast::parallel_for(n, [&](int64_t column) {
    std::vector<double> sizes(any ? k : 0);
    for (int64_t j = 0; j < std::ssize(sizes); ++j) {
      sizes[j] = weight_of(weights.codes.dtype(), weights.codes.value(column * k + j)) *
                 std::abs(weights.scale(column, j / kMoeBlock));
    }
    for (int64_t row = 0; row < std::ssize(factors); ++row) {
      auto [sum, exact_runs] = sums[row * n + column];
      double limit = 0;
      double variance = 0;
      for (const int64_t j : doubtful[row]) {
        limit += a.doubt[row * k + j] * sizes[j];
        variance += a.likely[row * k + j] * a.likely[row * k + j] * sizes[j] * sizes[j];
      }
      // Other codes need not add up exactly, even if these do.
      if (limit > 0 && exact_runs) sum = sum.widened(0, estimate(gemm, row, column).narrow);
      const double noise = std::sqrt(variance) + kLikelyShare * sum.radius();
      // The unit also loses a share of the difference, which is at most a half.
      sum = std::isfinite(limit) ? sum.widened(0, 1.5 * limit) : Interval::open(sum.value);
      outputs[row * n + column] = {
          (sum.held() * Interval{factors[row]}).held().rounded(layer.x.dtype()),
          noise * std::abs(factors[row])};
    }
  });
  return outputs;
}

// One expert's weighted outputs for these entries of `ids`.
std::vector<MoeElement> expert(const Moe& layer, size_t id, const std::vector<int64_t>& entries,
                               const Multiply& multiply) {
  const int64_t hidden = layer.x.shape()[1];
  const int64_t inner = layer.w2[id].codes.shape()[1];
  std::vector<Interval> tokens;
  std::vector<double> first(entries.size(), 1);
  std::vector<double> second(entries.size(), 1);
  for (size_t row = 0; row < entries.size(); ++row) {
    const int64_t token = entries[row] / layer.ids.shape()[1];
    for (int64_t k = 0; k < hidden; ++k) tokens.push_back({layer.x.value(token * hidden + k)});
    (layer.weights_first ? first : second)[row] = layer.weights.value(entries[row]);
  }
  const std::vector<MoeElement> halves = project(layer, tokens, layer.w1[id], first, multiply);
  std::vector<Interval> activations(halves.size() / 2, {0});
  fast::parallel_for(std::ssize(entries), [&](int64_t row) {
    for (int64_t j = 0; j < inner; ++j) {
      activations[row * inner + j] =
          silu_mul({layer.x.dtype(), Rounds::each}, halves[2 * row * inner + j].out,
                   halves[(2 * row + 1) * inner + j].out);
    }
  });
  return project(layer, activations, layer.w2[id], second, multiply);
}

}  // namespace

std::vector<ProductSum> legal_sums(const Gemm& gemm) {
  Gemm unscaled = gemm;
  for (Operand* operand : {&unscaled.a, &unscaled.b}) std::ranges::fill(operand->scales, 1);
  std::vector<ProductSum> sums(gemm.m() * gemm.n(), {{0}});
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    const auto exact = fast::certified_sums(gemm, tile);
    const bool exact_runs = exact || fast::certified_sums(unscaled, tile);
    const std::vector<Estimate> near = exact ? std::vector<Estimate>{} : fast::estimate(gemm, tile);
    const auto interval_at = [&](int64_t i) {
      if (exact) return Interval{(*exact)[i]};
      const double limit = exact_runs ? near[i].wide : near[i].narrow;
      return std::isfinite(near[i].sum + limit) ? Interval{near[i].sum}.widened(0, limit)
                                                : Interval::open(near[i].sum);
    };
    for (int64_t i = 0; i < tile.size(); ++i) {
      sums[(tile.row + i / tile.columns) * gemm.n() + tile.column + i % tile.columns] = {
          interval_at(i), exact_runs};
    }
  });
  return sums;
}

std::vector<MoeElement> moe(const Moe& layer, const Multiply& multiply) {
  const int64_t hidden = layer.x.shape()[1];
  const int64_t topk = layer.ids.shape()[1];
  std::vector<std::vector<int64_t>> entries(layer.w1.size());
  std::vector<int64_t> rows;  // of each entry, among its expert's
  for (int64_t i = 0; i < layer.ids.size(); ++i) {
    auto& own = entries[static_cast<size_t>(layer.ids.value(i))];
    rows.push_back(std::ssize(own));
    own.push_back(i);
  }
  std::vector<std::vector<MoeElement>> results(entries.size());
  for (size_t id = 0; id < entries.size(); ++id) {
    if (!entries[id].empty()) results[id] = expert(layer, id, entries[id], multiply);
  }

  std::vector<MoeElement> out(layer.x.size(), {{0}, 0});
  fast::parallel_for(layer.x.shape()[0], [&](int64_t token) {
    std::vector<Interval> terms;
    for (int64_t k = 0; k < hidden; ++k) {
      double variance = 0;
      terms.clear();
      for (int64_t i = token * topk; i < (token + 1) * topk; ++i) {
        const auto& [term, noise] =
            results[static_cast<size_t>(layer.ids.value(i))][rows[i] * hidden + k];
        terms.push_back(term);
        const double rounded = noise + 2 * ulp_at(layer.x.dtype(), term.value);
        variance += rounded * rounded;
      }
      out[token * hidden + k] = {sum_in_any_order(terms).held().rounded(layer.x.dtype()),
                                 std::sqrt(variance)};
    }
  });
  return out;
}

}  // namespace fp8check
