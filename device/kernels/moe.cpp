// The mixture of experts. Each pair of a token and an expert gets a row, sorted by expert, and each
// block of the two products takes up to 64 rows of one expert.
#include "kernels/activation.h"
#include "kernels/for_each.h"
#include "kernels/gemm.h"
#include "kernels/quantizer.h"
#include "kernels/subcall.h"

namespace fp8check::device {

struct Routes {
  struct Band {
    int64_t expert, first, rows;
  };

  Matrix ids, weights;
  int64_t experts, bands;
  int64_t *pair_at, *row_of;
  int64_t* next_row;  // of each expert; first, how many pairs it has
  Band* band;         // those at the end have no rows

  [[nodiscard]] FP8CHECK_ANYWHERE int64_t pairs() const { return ids.rows * ids.columns; }
  [[nodiscard]] FP8CHECK_DEVICE int64_t expert_of(int64_t pair) const {
    const uint8_t* id = ids.at(pair / ids.columns, pair % ids.columns);
    return ids.format == Format::int32 ? read<int32_t>(id) : read<int64_t>(id);
  }
  [[nodiscard]] FP8CHECK_DEVICE bool has_expert(int64_t pair) const {
    return static_cast<uint64_t>(expert_of(pair)) < static_cast<uint64_t>(experts);
  }
  [[nodiscard]] FP8CHECK_DEVICE float weight_at(int64_t row) const {
    return weights.load(pair_at[row] / ids.columns, pair_at[row] % ids.columns);
  }

  // One thread sorts them all, by counting.
  FP8CHECK_DEVICE void operator()(int64_t /*index*/) const {
    for (int64_t pair = 0; pair < pairs(); ++pair) pair_at[pair] = row_of[pair] = 0;
    for (int64_t pair = 0; pair < pairs(); ++pair) {
      if (has_expert(pair)) ++next_row[expert_of(pair)];
    }
    int64_t row = 0;
    int64_t used = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t first = row;
      row += next_row[expert];
      next_row[expert] = first;
      for (int64_t top = first; top < row; top += kTileRows) {
        band[used++] = {expert, top, least(row - top, kTileRows)};
      }
    }
    for (int64_t pair = 0; pair < pairs(); ++pair) {
      if (!has_expert(pair)) continue;
      row_of[pair] = next_row[expert_of(pair)]++;
      pair_at[row_of[pair]] = pair;
    }
    while (used < bands) band[used++] = {0, 0, 0};
  }
};

struct GatherTokens {
  Routes routes;
  Matrix x, out;

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / x.columns;
    const int64_t k = index % x.columns;
    out.store(row, k, x.load(routes.pair_at[row] / routes.ids.columns, k));
  }
};

// What becomes of a product's sums before they are stored.
struct Weighting {
  bool applies;
  Format rounded_first = Format::f32;

  [[nodiscard]] FP8CHECK_DEVICE float operator()(float sum, float weight) const {
    return rounded(rounded_first, sum) * (applies ? weight : 1);
  }
};

template <class Instruction>
struct ExpertGemm {
  static constexpr int kThreads = Sums<Instruction>::kThreads, kLanes = Instruction::kLanes;
  using Shared = GemmTiles;

  Routes routes;
  Matrix a, a_scales, out;
  Batch weights, scales;
  Weighting weighting;

  FP8CHECK_DEVICE void operator()(Shared& tiles, int64_t block, int thread) const {
    GemmThread<Instruction> me(block, thread, kTileRows, out.columns);
    const Routes::Band band = routes.band[me.layer];
    if (band.rows == 0) return;
    me.extent.rows = static_cast<int>(band.rows);
    Operand rows{a};
    rows.codes.data = a.at(band.first, 0);
    rows.codes.rows = band.rows;
    const Operand expert{weights[band.expert]};
    const Matrix b_scales = scales[band.expert];
    Sums<Instruction> total;
    for (int64_t group = 0; group < a_scales.columns; ++group) {
      Sums<Instruction> products;
      me.chain(products, tiles, rows, expert, group * 128, group * 128 + 128, [](int64_t) {});
      const float b_scale = b_scales.load(me.column / 128, group);
      me.for_each([&](int i, int row, int /*column*/) {
        total[i] = fmaf(products[i], a_scales.load(band.first + row, group) * b_scale, total[i]);
      });
    }
    me.for_each([&](int i, int row, int column) {
      out.store(band.first + row, me.column + column,
                weighting(total[i], routes.weight_at(band.first + row)));
    });
  }
};

struct Activate {
  Matrix halves, out;
  Format of_silu;

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / out.columns;
    const int64_t j = index % out.columns;
    out.store(row, j,
              rounded(of_silu, silu(halves.load(row, j))) * halves.load(row, out.columns + j));
  }
};

struct AddExperts {
  Routes routes;
  Matrix results, out;
  Format of_sum;  // the slots' order is one that atomic additions can take

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t token = index / out.columns;
    const int64_t k = index % out.columns;
    float sum = 0;
    for (int64_t slot = 0; slot < routes.ids.columns; ++slot) {
      sum =
          rounded(of_sum, sum + results.load(routes.row_of[token * routes.ids.columns + slot], k));
    }
    out.store(token, k, sum);
  }
};

namespace {

// The first choice is the default.
int optional_choice(const Call& call, std::string_view key,
                    std::initializer_list<std::string_view> choices) {
  return call.has_key(key) ? call.choice(key, choices) : 0;
}

Quantizer moe_quantizer(const Call& call, const std::string& weights) {
  const Format in = call.floats("x").format;
  const Format out = call.batch(weights).first.format;
  const std::string own =
      weights == "w2" && call.has_key("second_recipe") ? call.key("second_recipe") : "same";
  if (own == "same")
    return with_stated_keys(call, find_quantizer(call.key("recipe"), "group", in, out));
  if (own != "aiter-asm") return find_quantizer(own, "group", in, out);
  Quantizer by_factor = find_quantizer("transformer-engine", "group", in, out);
  by_factor.least_amax = 1e-6F;
  return by_factor;
}

// out = quantize(rows) * the expert's weights `name`.
void project(const Call& call, const Routes& routes, const Matrix& rows, const std::string& name,
             const Matrix& out, Weighting weighting) {
  const Batch weights = call.batch(name);
  const Batch scales = call.batch(name + "_scale");
  const int64_t groups = rows.columns / 128;
  require(rows.columns % 128 == 0 && out.columns % 128 == 0 && weights.count == routes.experts &&
              weights.first.rows == out.columns && weights.first.columns == rows.columns &&
              scales.count == routes.experts && scales.first.rows == out.columns / 128 &&
              scales.first.columns == groups,
          "whole blocks of " + name + " for each expert, and their scales");
  const Format format = weights.first.format;
  const ScratchTensor codes(format, 1, rows.rows, rows.columns);
  const ScratchTensor a_scales(Format::f32, 1, rows.rows, groups);
  quantize_blocks(call, moe_quantizer(call, name), rows, codes.matrix(),
                  Scales(a_scales.matrix(), 0, rows.rows, groups), 1, 128);
  with_instruction(call, {format, format}, [&](auto instruction) {
    launch(call, gemm_blocks(routes.bands, kTileRows, out.columns),
           ExpertGemm<decltype(instruction)>{routes, codes.matrix(), a_scales.matrix(), out,
                                             weights, scales, weighting});
  });
}

}  // namespace

void run_moe(const Call& call) {
  const Matrix x = call.floats("x");
  const Matrix out = call.floats("out");
  Routes routes{};
  routes.ids = call.matrix("topk_ids");
  routes.weights = call.floats("topk_weights");
  require(is_index(routes.ids.format) && routes.ids.rows == x.rows &&
              routes.weights.rows == x.rows && routes.weights.columns == routes.ids.columns &&
              out.rows == x.rows && out.columns == x.columns,
          "x and out of [M,H], and integer ids and their weights of [M,topk]");
  const int64_t pairs = routes.pairs();
  const int64_t inner = call.batch("w2").first.columns;
  routes.experts = call.batch("w2").count;
  routes.bands = pairs / kTileRows + std::min(routes.experts, pairs);
  Scratch order(2 * pairs * sizeof(int64_t));
  Scratch bands(routes.bands * sizeof(Routes::Band));
  Scratch counts(routes.experts * sizeof(int64_t), 0);
  routes.next_row = reinterpret_cast<int64_t*>(counts.data());
  routes.pair_at = reinterpret_cast<int64_t*>(order.data());
  routes.row_of = routes.pair_at + pairs;
  routes.band = reinterpret_cast<Routes::Band*>(bands.data());
  for_each(call, 1, routes);

  const bool first = call.choice("weight_at", {"output", "input"}) == 1;
  const auto x_format_if = [&](bool rounds) { return rounds ? x.format : Format::f32; };
  const bool rounds_halves = optional_choice(call, "gate_up", {"rounded", "f32"}) == 0;
  const int silu_roundings = 2 - optional_choice(call, "rounds", {"each", "last", "none"});
  const int result_rounds =
      optional_choice(call, "result_rounds", {"last", "each", "first", "none"});
  const bool is_atomic = optional_choice(call, "sum", {"f32", "atomic", "atomic-slices"}) > 0;
  const Weighting second{!first, x_format_if(result_rounds == 1 || result_rounds == 2)};
  // It holds the tokens, and then the results.
  const ScratchTensor wide(x_format_if(result_rounds < 2), 1, pairs, x.columns);
  const ScratchTensor halves(x_format_if(rounds_halves), 1, pairs, 2 * inner);
  const ScratchTensor activations(x_format_if(silu_roundings > 0), 1, pairs, inner);
  for_each(call, pairs * x.columns, GatherTokens{routes, x, wide.matrix()});
  project(call, routes, wide.matrix(), "w1", halves.matrix(), {first});
  for_each(call, pairs * inner,
           Activate{halves.matrix(), activations.matrix(), x_format_if(silu_roundings == 2)});
  project(call, routes, activations.matrix(), "w2", wide.matrix(), second);
  for_each(call, out.rows * out.columns,
           AddExperts{routes, wide.matrix(), out, x_format_if(is_atomic)});
}

}  // namespace fp8check::device
