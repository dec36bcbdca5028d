#include "layer/moe.h"

#include "fast/gemm.h"
#include "fast/repeats.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// The share of a worst-case limit that counts as noise. Real units lose less than that.
constexpr double kLikelyShare = 0.125;

// An element that a legal kernel may give another code or scale than the reference does.
struct Doubt {
  int64_t k;
  double limit;   // how far its code * scale can be from the reference's
  double likely;  // the part of that which counts as noise
};

// Rows in groups of 128, quantized as the reference does it.
struct Quantized {
  Operand operand;
  std::vector<std::vector<Doubt>> doubts;  // of each row

  // From value(row, j).
  template <class Value>
  Quantized(const Moe& layer, int64_t rows, int64_t k, const Value& value)
      : operand{Tensor(layer.quantizers.front().out(), {rows, k}),
                std::vector<float>(rows * k / kMoeBlock), 1, k / kMoeBlock},
        doubts(rows) {
    fast::parallel_for(rows, [&](int64_t row) {
      std::vector<Interval> values(kMoeBlock, {0});
      for (int64_t begin = 0; begin < k; begin += kMoeBlock) {
        for (int64_t j = 0; j < kMoeBlock; ++j) values[j] = value(row, begin + j);
        add_group(layer, values, row, begin);
      }
    });
  }

  Quantized(const Quantized& all, const std::vector<int64_t>& rows)
      : operand(fast::select({all.operand, all.operand, kMoeBlock, {}, {}}, rows, {}).a) {
    for (const int64_t row : rows) doubts.push_back(all.doubts[row]);
  }

 private:
  void add_group(const Moe& layer, std::span<const Interval> values, int64_t row, int64_t begin) {
    const int64_t first = row * operand.codes.shape()[1] + begin;
    const AmaxInterval amax(values);
    const Quantizer& usual = layer.quantizers.front();
    const Dtype out = usual.out();
    const Scaling expected = usual.scaling(amax.value);
    operand.scales[first / kMoeBlock] = expected.scale;
    std::vector<Scaling> scalings{expected};
    for (const Quantizer& variant : layer.quantizers) {
      for (const Scaling& other : scalings_within(variant, amax, layer.x.dtype())) {
        if (other.scale != expected.scale || other.operand != expected.operand) {
          scalings.push_back(other);
        }
      }
    }
    const bool finite = !amax.open && !amax.high.nan && std::isfinite(amax.high.value);
    for (int64_t j = 0; j < kMoeBlock; ++j) {
      const LegalCodes codes = codes_within(usual, values[j], scalings);
      const double code = decode(out, codes.expected);
      operand.codes.set_code(first + j, codes.expected);
      // No value is above the kernel's own amax, so it cannot overflow to NaN even with no clamp.
      double limit = !finite || std::isnan(code) ? INFINITY : 0;
      if (limit == 0 && scalings.size() == 1 && codes.low == codes.high) continue;
      const Interval legal{code, decode(out, codes.low), decode(out, codes.high)};
      for (const Scaling& scaling : scalings) {
        const Interval real = legal * Interval{scaling.scale};
        limit = std::max(limit, Interval{code * expected.scale, real.low, real.high}.radius());
      }
      const double step = ulp_at(out, code) * expected.scale + kLikelyShare * values[j].radius();
      if (limit != 0) doubts[row].push_back({begin + j, limit, std::min(limit, step)});
    }
  }
};

// weight_of() for each code of an 8-bit format.
std::array<double, 256> weights_of_codes(Dtype dtype) {
  std::array<double, 256> weights{};
  for (size_t code = 0; code < weights.size(); ++code) {
    weights[code] = weight_of(dtype, decode(dtype, code));
  }
  return weights;
}

// a * weights', where each row is then multiplied by its factor and rounded to T.
std::vector<MoeElement> project(const Moe& layer, const Quantized& a, const Operand& weights,
                                const std::vector<double>& factors, const Multiply& multiply) {
  const Gemm gemm{a.operand, weights, kMoeBlock, {}, {Dtype::f32}};
  const int64_t n = gemm.n();
  const std::vector<ProductSum> sums = multiply(gemm);
  const std::array<double, 256> sizes = weights_of_codes(weights.codes.dtype());
  std::vector<MoeElement> outputs(sums.size(), {{0}, 0});
  fast::for_each_tile(gemm.m(), n, [&](const fast::Tile& tile) {
    for (int64_t column = tile.column; column < tile.column + tile.columns; ++column) {
      const std::byte* codes = weights.row(column, 0).codes;
      const float* scales = &weights.scales[column / weights.rows_per_scale * weights.groups];
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        auto [sum, exact_runs] = sums[row * n + column];
        double limit = 0;
        double variance = 0;
        for (const Doubt& doubt : a.doubts[row]) {
          const double size =
              sizes[static_cast<size_t>(codes[doubt.k])] * std::abs(scales[doubt.k / kMoeBlock]);
          limit += doubt.limit * size;
          variance += doubt.likely * doubt.likely * size * size;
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
    }
  });
  return outputs;
}

// One expert's weighted outputs for these entries of `ids`.
std::vector<MoeElement> expert(const Moe& layer, const Quantized& x, size_t id,
                               const std::vector<int64_t>& entries, const Multiply& multiply) {
  const int64_t inner = layer.w2[id].codes.shape()[1];
  std::vector<int64_t> tokens(entries.size());
  std::vector<double> first(entries.size(), 1);
  std::vector<double> second(entries.size(), 1);
  for (size_t row = 0; row < entries.size(); ++row) {
    tokens[row] = entries[row] / layer.ids.shape()[1];
    (layer.weights_first ? first : second)[row] = layer.weights.value(entries[row]);
  }
  const std::vector<MoeElement> halves = project(layer, {x, tokens}, layer.w1[id], first, multiply);
  const Quantized activations(layer, std::ssize(entries), inner, [&](int64_t row, int64_t j) {
    return silu_mul({layer.x.dtype(), Rounds::each}, halves[2 * row * inner + j].out,
                    halves[(2 * row + 1) * inner + j].out);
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
  const Quantized x(layer, layer.x.shape()[0], hidden, [&](int64_t token, int64_t k) {
    return Interval{layer.x.value(token * hidden + k)};
  });
  std::vector<std::vector<MoeElement>> results(entries.size());
  for (size_t id = 0; id < entries.size(); ++id) {
    if (!entries[id].empty()) results[id] = expert(layer, x, id, entries[id], multiply);
  }

  std::vector<MoeElement> out(layer.x.size(), {{0}, 0});
  fast::parallel_for(layer.x.shape()[0], [&](int64_t token) {
    std::vector<const MoeElement*> chosen;
    for (int64_t i = token * topk; i < (token + 1) * topk; ++i) {
      chosen.push_back(&results[static_cast<size_t>(layer.ids.value(i))][rows[i] * hidden]);
    }
    std::vector<Interval> terms;
    for (int64_t k = 0; k < hidden; ++k) {
      double variance = 0;
      terms.clear();
      for (const MoeElement* row : chosen) {
        const auto& [term, noise] = row[k];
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
