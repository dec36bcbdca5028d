#include "layer/moe.h"

#include <cfloat>

#include "fast/gemm.h"
#include "fast/repeats.h"
#include "fast/vectorised.h"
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
  bool of_code;   // and not of the scale alone
};

// Those of a row's doubts, which ascend, that lie under one scale.
std::span<const Doubt> doubts_in(std::span<const Doubt> row, int64_t group) {
  return std::ranges::equal_range(row, group, {},
                                  [](const Doubt& one) { return one.k / kMoeBlock; });
}

// The 128 columns of an operand that lie under one scale.
Operand group_of(const Operand& whole, int64_t group) {
  const Tensor& codes = whole.codes;
  Operand part{
      codes.view(codes.dtype(), {codes.shape()[0], kMoeBlock}, group * kMoeBlock, codes.strides())
          .contiguous(),
      {},
      whole.rows_per_scale};
  for (int64_t i = group; i < std::ssize(whole.scales); i += whole.groups) {
    part.scales.push_back(whole.scales[i]);
  }
  return part;
}

std::vector<Scaling> scalings_of(const Quantizer& variant, double error, const AmaxInterval& amax) {
  std::vector<Scaling> scalings = scalings_within(variant, amax, Dtype::f32);
  for (size_t i = error > 0 ? scalings.size() : 0; i-- > 0;) {
    for (const double gain : {1 - error, 1 + error}) {
      Scaling off = scalings[i];
      off.scale = static_cast<float>(off.scale * gain);
      off.operand = static_cast<float>(off.operand * gain);
      scalings.push_back(off);
    }
  }
  return scalings;
}

// Rows in groups of 128, quantized as the reference does it.
struct Quantized {
  Operand operand;
  std::vector<std::vector<Doubt>> doubts;  // of each row

  // From value(row, j).
  template <class Value>
  Quantized(const MoeQuantizer& quantizer, int64_t rows, int64_t k, const Value& value)
      : operand{Tensor(quantizer.variants.front().out(), {rows, k}),
                std::vector<float>(rows * k / kMoeBlock), 1, k / kMoeBlock},
        doubts(rows) {
    fast::parallel_for(rows, [&](int64_t row) {
      std::vector<Interval> values(kMoeBlock, {0});
      for (int64_t begin = 0; begin < k; begin += kMoeBlock) {
        for (int64_t j = 0; j < kMoeBlock; ++j) values[j] = value(row, begin + j);
        add_group(quantizer, values, row, begin);
      }
    });
  }

  Quantized(const Quantized& all, const std::vector<int64_t>& rows)
      : operand(fast::select({all.operand, all.operand, kMoeBlock, {}, {}}, rows, {}).a) {
    for (const int64_t row : rows) doubts.push_back(all.doubts[row]);
  }

  // One group of every row.
  Quantized(const Quantized& all, int64_t group) : operand(group_of(all.operand, group)) {
    for (const std::vector<Doubt>& row : all.doubts) {
      std::vector<Doubt>& own = doubts.emplace_back();
      for (const Doubt& doubt : doubts_in(row, group)) own.emplace_back(doubt).k %= kMoeBlock;
    }
  }

 private:
  void add_group(const MoeQuantizer& quantizer, std::span<const Interval> values, int64_t row,
                 int64_t begin) {
    const int64_t first = row * operand.codes.shape()[1] + begin;
    const AmaxInterval amax(values);
    const Quantizer& usual = quantizer.variants.front();
    const Dtype out = usual.out();
    const Scaling expected = usual.scaling(amax.value);
    operand.scales[first / kMoeBlock] = expected.scale;
    bool is_bounded = !amax.open && !amax.high.nan && std::isfinite(amax.high.value);
    std::vector<std::vector<Scaling>> scalings;  // of each variant
    for (const Quantizer& variant : quantizer.variants) {
      scalings.push_back(scalings_of(variant, quantizer.error, amax));
      is_bounded = is_bounded && std::ranges::none_of(scalings.back(), &Scaling::any_codes);
    }
    for (int64_t j = 0; j < kMoeBlock; ++j) {
      Doubt doubt{begin + j, is_bounded ? 0 : INFINITY, 0, false};
      double code = 0;
      for (size_t i = 0; i < scalings.size(); ++i) {
        const LegalCodes codes = codes_within(quantizer.variants[i], values[j], scalings[i]);
        if (i == 0) {
          operand.codes.set_code(first + j, codes.expected);
          code = decode(out, codes.expected);
        }
        // No value is above the kernel's own amax, so it cannot overflow to NaN even with no clamp.
        if (std::isnan(decode(out, codes.expected))) doubt.limit = INFINITY;
        const Interval legal{code, decode(out, codes.low), decode(out, codes.high)};
        doubt.of_code = doubt.of_code || legal.low != code || legal.high != code;
        for (const Scaling& scaling : scalings[i]) {
          if (!doubt.of_code && scaling.scale == expected.scale) continue;
          const Interval real = legal * Interval{scaling.scale};
          doubt.limit =
              std::max(doubt.limit, Interval{code * expected.scale, real.low, real.high}.radius());
        }
      }
      if (doubt.limit == 0) continue;
      const double step = ulp_at(out, code) * expected.scale + kLikelyShare * values[j].radius();
      doubt.likely = std::min(doubt.limit, step);
      doubts[row].push_back(doubt);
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

// What the doubts of each row of a tile add up to in each of its columns, row-major.
struct DoubtSums {
  std::vector<double> limit, variance, of_codes;

  DoubtSums(const Quantized& a, const Operand& weights, const fast::Tile& tile)
      : limit(tile.size()), variance(tile.size()), of_codes(tile.size()) {
    const auto rows = std::span(a.doubts).subspan(tile.row, tile.rows);
    if (std::ranges::all_of(rows, [](const auto& row) { return row.empty(); })) return;
    const std::array<double, 256> of_code = weights_of_codes(weights.codes.dtype());
    std::vector<double> sizes(kMoeBlock * tile.columns);  // of one group's weights, by k
    for (int64_t group = 0; group < weights.groups; ++group) {
      if (std::ranges::all_of(rows, [&](const auto& row) { return doubts_in(row, group).empty(); }))
        continue;
      for (int64_t j = 0; j < tile.columns; ++j) {
        const std::byte* codes = weights.row(tile.column + j, group * kMoeBlock).codes;
        const double scale = std::abs(weights.scale(tile.column + j, group));
        for (int64_t k = 0; k < kMoeBlock; ++k) {
          sizes[k * tile.columns + j] = of_code[static_cast<size_t>(codes[k])] * scale;
        }
      }
      fast::vectorised([&] {
        for (int64_t i = 0; i < tile.rows; ++i) {
          for (const Doubt doubt : doubts_in(rows[i], group)) {
            const double* size = &sizes[doubt.k % kMoeBlock * tile.columns];
            for (int64_t j = 0, at = i * tile.columns; j < tile.columns; ++j) {
              limit[at + j] += doubt.limit * size[j];
              of_codes[at + j] += doubt.of_code ? size[j] : 0;
              variance[at + j] += doubt.likely * doubt.likely * size[j] * size[j];
            }
          }
        }
      });
    }
  }
};

// a * weights', before any rounding.
std::vector<MoeElement> project(const Quantized& a, const Operand& weights,
                                const Multiply& multiply) {
  const Gemm gemm{a.operand, weights, kMoeBlock, {}, {Dtype::f32}};
  const int64_t n = gemm.n();
  const std::vector<ProductSum> sums = multiply(gemm);
  std::vector<MoeElement> outputs(sums.size(), {{0}, 0});
  fast::for_each_tile(gemm.m(), n, [&](const fast::Tile& tile) {
    const DoubtSums doubts(a, weights, tile);
    std::vector<Estimate> estimates;  // once an element needs them
    for (int64_t row = tile.row, i = 0; row < tile.row + tile.rows; ++row) {
      for (int64_t column = tile.column; column < tile.column + tile.columns; ++column, ++i) {
        auto [sum, exact_runs] = sums[row * n + column];
        const double limit = doubts.limit[i];
        // Other codes need not add up exactly, even if these do. Under other scales they still do,
        // but their scaled sums are rounded.
        if (limit > 0 && exact_runs) {
          if (estimates.empty()) estimates = fast::estimate(gemm, tile);
          sum = sum.widened(0, doubts.of_codes[i] > 0 ? estimates[i].narrow : estimates[i].wide);
        }
        const double noise = std::sqrt(doubts.variance[i]) + kLikelyShare * sum.radius();
        // The unit also loses a share of the difference, which is at most a half.
        sum = std::isfinite(limit) ? sum.widened(0, 1.5 * limit) : Interval::open(sum.value);
        outputs[row * n + column] = {sum, noise};
      }
    }
  });
  return outputs;
}

// The reference holds an f32, and a kernel that or something wider.
Interval unrounded(const Interval& x) {
  Interval held = x.held();
  held.value = static_cast<float>(held.value);
  return held;
}

Interval rounded_to_t(const Moe& layer, const Interval& x) {
  return (layer.steps_in_f32 ? unrounded(x) : x.held()).rounded(layer.x.dtype());
}

// What one expert adds to an element of the output: one term, or one for each slice.
struct Terms {
  Interval sum{0};
  double noise = 0;
  double positive = 0, negative = 0;  // the most that the terms of each sign add up to
  int64_t count = 0;                  // of those that need not be zero
  double size = 0;                    // the sum of the reference's magnitudes

  void add(const Interval& term) {
    sum = {sum.value + term.value, sum.low + term.low, sum.high + term.high};
    positive += std::max(term.high, 0.0);
    negative -= std::min(term.low, 0.0);
    count += term.low == 0 && term.high == 0 ? 0 : 1;
    size += std::abs(term.value);
  }
};

Terms whole_result(const Moe& layer, const MoeElement& result, double weight) {
  const Dtype dtype = layer.x.dtype();
  const MoeRoundings& roundings = layer.roundings;
  const Interval held = result.out.held();
  const Interval term =
      (roundings.unweighted ? held.rounded(dtype).held() : held) * Interval{weight};
  Terms terms{.noise = result.noise * std::abs(weight)};
  terms.add(roundings.weighted ? rounded_to_t(layer, term) : unrounded(term));
  return terms;
}

// `groups` has the unweighted sum of each 128 of I. However they are joined into slices, the
// slices' magnitudes add up to no more than theirs, and each rounding moves a slice by a share.
Terms sliced_result(const Moe& layer, const MoeElement& result, double weight,
                    const Terms& groups) {
  const Dtype dtype = layer.x.dtype();
  const int roundings = layer.roundings.unweighted ? 2 : 1;
  const double spare = 2 * result.out.radius();  // for the f32 sums within slices
  const double magnitude = groups.positive + groups.negative + spare;
  const double gain = std::abs(weight);
  const double most_gain = std::max(gain, layer.roundings.unweighted ? 1.0 : 0.0);
  const double underflow = (ulp_at(dtype, 0) + FLT_MIN) * std::max(gain, 1.0);
  const double share = roundings * ulp_at(dtype, 1) / 2 * (1 + 0x1p-7);
  const double error =
      share * magnitude * gain + static_cast<double>(roundings * groups.count) * underflow;
  const Interval sum = result.out.held() * Interval{weight};
  const bool may_overflow = !(magnitude * most_gain + error < 0.99 * largest(dtype));
  Terms terms{may_overflow ? Interval::open(sum.value) : sum.widened(0, error),
              (result.noise + share * groups.size) * gain,
              (groups.positive + spare) * gain + error,
              (groups.negative + spare) * gain + error,
              groups.count,
              groups.size * gain};
  if (weight < 0) std::swap(terms.positive, terms.negative);
  return terms;
}

// One expert's weighted outputs for these entries of `ids`.
std::vector<Terms> expert(const Moe& layer, const Quantized& x, size_t id,
                          const std::vector<int64_t>& entries,
                          const std::array<Multiply, 2>& products) {
  const Dtype dtype = layer.x.dtype();
  const Operand& w2 = layer.w2[id];
  const int64_t hidden = w2.codes.shape()[0];
  const int64_t inner = w2.codes.shape()[1];
  std::vector<int64_t> tokens(entries.size());
  std::vector<double> first(entries.size(), 1);
  std::vector<double> second(entries.size(), 1);
  for (size_t row = 0; row < entries.size(); ++row) {
    tokens[row] = entries[row] / layer.ids.shape()[1];
    (layer.weights_first ? first : second)[row] = layer.weights.value(entries[row]);
  }
  const std::vector<MoeElement> halves = project({x, tokens}, layer.w1[id], products[0]);
  const auto half = [&](int64_t row, int64_t j) {
    const Interval weighted = halves[2 * row * inner + j].out.held() * Interval{first[row]};
    return layer.roundings.halves ? rounded_to_t(layer, weighted) : unrounded(weighted);
  };
  const Quantized activations(
      layer.quantizers[1], std::ssize(entries), inner, [&](int64_t row, int64_t j) {
        return silu_mul({dtype, layer.roundings.activation}, half(row, j), half(row, inner + j));
      });
  const std::vector<MoeElement> results = project(activations, w2, products[1]);
  std::vector<Terms> terms(results.size());
  const bool may_be_cut = layer.roundings.sum == MoeRoundings::Sum::atomic_slices && w2.groups > 1;
  for (int64_t group = 0; may_be_cut && group < w2.groups; ++group) {
    const std::vector<MoeElement> sums =
        project({activations, group}, group_of(w2, group), products[1]);
    for (size_t i = 0; i < terms.size(); ++i) terms[i].add(sums[i].out);
  }
  fast::parallel_for(std::ssize(entries), [&](int64_t row) {
    for (int64_t i = row * hidden; i < (row + 1) * hidden; ++i) {
      terms[i] = terms[i].count > 1 && second[row] != 0
                     ? sliced_result(layer, results[i], second[row], terms[i])
                     : whole_result(layer, results[i], second[row]);
    }
  });
  return terms;
}

// Additions of zero are exact, and the last addition is the output's own rounding. Each of the
// others loses at most half an ULP of a partial sum, which lies between the sum of the negative
// terms and that of the positive ones, but for its own errors.
MoeElement added_in(Dtype dtype, const Terms& all) {
  const auto roundings = static_cast<double>(std::max<int64_t>(all.count - 2, 0));
  const double growth = std::min(1 + roundings * ulp_at(dtype, 1), 2.0);
  const double most = std::max(all.positive, all.negative) * growth;
  if (!std::isfinite(most) || (roundings > 0 && most > largest(dtype))) {
    return {Interval::open(all.sum.value), 0};
  }
  const double step = ulp_at(dtype, most) / 2 + FLT_MIN;
  return {all.sum.widened(0, roundings * step), std::sqrt(roundings) * ulp_at(dtype, all.size) / 2};
}

// One element of the output, from what each of its token's experts adds.
MoeElement total_of(const Moe& layer, std::span<const Terms* const> experts, int64_t k,
                    std::vector<Interval>& sums) {
  const Dtype dtype = layer.x.dtype();
  double variance = 0;
  float in_order = 0;
  Terms all;
  sums.clear();
  for (const Terms* row : experts) {
    const Terms& own = row[k];
    sums.push_back(own.sum);
    in_order += static_cast<float>(own.sum.value);
    all = {{all.sum.value + own.sum.value, all.sum.low + own.sum.low, all.sum.high + own.sum.high},
           0,
           all.positive + own.positive,
           all.negative + own.negative,
           all.count + own.count,
           all.size + own.size};
    // The noise model takes each expert's result to be off by two ULPs too.
    const double noise = own.noise + 2 * ulp_at(dtype, own.sum.value);
    variance += noise * noise;
  }
  const bool is_atomic = layer.roundings.sum != MoeRoundings::Sum::f32;
  MoeElement total = is_atomic ? added_in(dtype, all) : MoeElement{sum_in_any_order(sums), 0};
  if (layer.steps_in_f32 && !is_atomic) total.out.value = in_order;
  return {total.out.held().rounded(dtype), std::sqrt(variance + total.noise * total.noise)};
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

std::vector<MoeElement> moe(const Moe& layer, const std::array<Multiply, 2>& products) {
  const int64_t hidden = layer.x.shape()[1];
  const int64_t topk = layer.ids.shape()[1];
  std::vector<std::vector<int64_t>> entries(layer.w1.size());
  std::vector<int64_t> rows;  // of each entry, among its expert's
  for (int64_t i = 0; i < layer.ids.size(); ++i) {
    auto& own = entries[static_cast<size_t>(layer.ids.value(i))];
    rows.push_back(std::ssize(own));
    own.push_back(i);
  }
  const Quantized x(layer.quantizers[0], layer.x.shape()[0], hidden, [&](int64_t token, int64_t k) {
    return Interval{layer.x.value(token * hidden + k)};
  });
  std::vector<std::vector<Terms>> results(entries.size());
  for (size_t id = 0; id < entries.size(); ++id) {
    if (!entries[id].empty()) results[id] = expert(layer, x, id, entries[id], products);
  }

  std::vector<MoeElement> out(layer.x.size(), {{0}, 0});
  fast::parallel_for(layer.x.shape()[0], [&](int64_t token) {
    std::vector<const Terms*> chosen;
    for (int64_t i = token * topk; i < (token + 1) * topk; ++i) {
      chosen.push_back(&results[static_cast<size_t>(layer.ids.value(i))][rows[i] * hidden]);
    }
    std::vector<Interval> sums;  // spares each element an allocation
    for (int64_t k = 0; k < hidden; ++k) out[token * hidden + k] = total_of(layer, chosen, k, sums);
  });
  return out;
}

}  // namespace fp8check
