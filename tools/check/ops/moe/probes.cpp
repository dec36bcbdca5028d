// The probes of a mixture of experts. In most, both products and both quantizers are exact. The
// judge does not take that on trust: it computes exactness from the data.
#include <fmt/format.h>

#include <cstring>

#include "core/covering_probes.h"
#include "core/random_data.h"
#include "core/repeated_rows.h"
#include "fast/parallel.h"
#include "fast/quantizer.h"
#include "numerics/format_traits.h"
#include "ops/moe/operation.h"

namespace fp8check {
namespace {

struct Size {
  int64_t tokens;  // that differ; a case with more repeats them
  int64_t hidden, inner, experts, topk;
  bool takes_all;  // whether an even routing is sure to reach every expert that it can
};

enum class Routing : uint8_t {
  even,
  crowded  // one expert gets every token, and half of the others get none
};

// Which factor of the activation is a dense sum.
enum class Dense : uint8_t { up, both };

// Random::sign() with no branch, which would be mispredicted for every other weight.
double sign_from(Random& random) {
  return static_cast<double>(1 - 2 * static_cast<int>(random.bits() % 2));
}

// The first tokens take every expert in turn. However few they are, one of them takes the last.
void deal_experts(Tensor& ids, const Size& size, Random& random) {
  std::vector<int64_t> deck = shuffled(size.experts, random);
  const int64_t dealt = std::min(ids.size(), round_up(size.experts, size.topk));
  std::swap(*std::ranges::max_element(deck), deck[random.below(std::min(dealt, size.experts))]);
  for (int64_t i = 0; i < dealt; ++i) ids.set_code(i, deck[i % size.experts]);
}

// Each token takes distinct experts, in any order. Weights have `bits` significant bits.
void route(Case& made, const Size& size, Routing routing, int bits, Random& random) {
  std::vector<int64_t> pool = consecutive(0, size.experts);
  const auto draw = [&](int64_t from, int64_t count) {
    for (int64_t i = from; i < count; ++i) {
      std::swap(pool[i], pool[i + random.below(std::ssize(pool) - i)]);
    }
  };
  const bool crowded = routing == Routing::crowded;
  draw(0, size.experts);
  if (crowded) pool.resize(std::max(size.topk, size.experts / 2));
  Tensor& ids = made.tensors.at("topk_ids");
  Tensor& weights = made.tensors.at("topk_weights");
  for (int64_t token = 0; token < size.tokens; ++token) {
    draw(crowded ? 1 : 0, size.topk);
    for (int64_t slot = 0; slot < size.topk; ++slot) {
      const int64_t i = token * size.topk + slot;
      ids.set_code(i, pool[(slot + token) % size.topk]);
      const auto digits = static_cast<double>((1 << (bits - 1)) + random.below(1 << (bits - 1)));
      weights.set_value(i, digits * pow2(1 - bits - static_cast<int>((i + token) % 2)));
    }
  }
  if (size.takes_all && !crowded) deal_experts(ids, size, random);
}

// Only one of each token's experts counts, so that no other hides its low bits.
void route_to_one(Case& made, const Size& size, Random random) {
  route(made, size, Routing::even, 1, random);
  Tensor& weights = made.tensors.at("topk_weights");
  for (int64_t i = 0; i < weights.size(); ++i) {
    weights.set_value(i, i % size.topk == i / size.topk % size.topk ? 1 : 0);
  }
}

// Gives weights [E,rows,k] the values value(row, column, random), under scales that are 2^unit(row)
// times a random small power of two. An expert that no token takes holds NaN if `poison`.
template <class Unit, class Value>
void fill_weights(Case& made, const std::string& name, bool poison, Random& random, Unit unit,
                  Value value) {
  Tensor& codes = made.tensors.at(name);
  Tensor& scales = made.tensors.at(name + "_scale");
  const Shape& shape = codes.shape();
  const int64_t across = scales.shape()[2];
  for (int64_t i = 0; i < scales.size(); ++i) {
    scales.set_value(i, pow2(unit(i / across * kMoeBlock % shape[1]) + random.between(-1, 2)));
  }
  std::vector<bool> used(shape[0], !poison);
  const Tensor& ids = made.tensors.at("topk_ids");
  for (int64_t i = 0; i < ids.size(); ++i) used[ids.code(i)] = true;
  const Random base(random.bits());
  const Quantizer exact_cast({}, Dtype::f32, codes.dtype());
  const int64_t in_band = kMoeBlock * shape[2];
  fast::parallel_for(scales.size() / across, [&](int64_t band) {
    std::byte* to = codes.data() + band * in_band;
    if (!used[band * kMoeBlock / shape[1]]) {
      std::memset(to, static_cast<int>(exact_cast.nan_code()), in_band);
      return;
    }
    std::vector<Scaling> scalings;
    for (const double scale : values_in(scales, band)) {
      scalings.push_back(exact_cast.given(static_cast<float>(scale)));
    }
    Tensor real(Dtype::f32, {1, shape[2]});
    auto* values = reinterpret_cast<float*>(real.data());
    const Blocks blocks{1, shape[2], 1, kMoeBlock};
    for (int64_t line = band * kMoeBlock; line < (band + 1) * kMoeBlock; ++line, to += shape[2]) {
      Random own = base.fork(line);
      const int64_t row = line % shape[1];
      for (int64_t k = 0; k < blocks.columns; ++k)
        values[k] = static_cast<float>(value(row, k, own));
      fast::cast_row(real, exact_cast, blocks, scalings, 0, reinterpret_cast<uint8_t*>(to));
    }
  });
}

// Whether the second quantizer's inputs or scales are known only to a few ULPs, so that one which
// lies on a tie has two legal codes.
bool has_open_ties(const Case& contract) {
  return moe_roundings(contract).activation == Rounds::none || second_quantizer(contract).error > 0;
}

// An atomic sum of two terms has one legal result, and a longer one has several. So each row of w2
// is kept in only some of the experts, and with `by_group` in only one 128 of I. Every expert and
// every activation still decides some outputs, to which about two terms add up.
void thin_out_w2(Case& made, const Size& size, bool by_group, Random random) {
  const int64_t parts = by_group ? size.inner / kMoeBlock : 1;
  const int64_t width = size.inner / parts;
  const int64_t rows = std::max<int64_t>(size.hidden / ceil_div(size.topk, 2) / parts, 2);
  std::byte* codes = made.tensors.at("w2").data();
  for (int64_t expert = 0; expert < size.experts; ++expert) {
    const std::vector<int64_t> deck = shuffled(size.hidden, random);
    std::vector<bool> kept(size.hidden * parts);
    for (int64_t i = 0; i < rows * parts; ++i)
      kept[deck[i % size.hidden] * parts + i / rows] = true;
    for (const bool is_kept : kept) {
      if (!is_kept) std::fill_n(codes, width, std::byte{0});
      codes += width;
    }
  }
}

// In each 128 of x, one element is F times a power of two, which is then the scale, and the next is
// a constant. In each 128 activations, one is made of just those two, and plays the same part. The
// weights of all other sums are zero there.
void exact(Case& made, const Size& size, Routing routing, Dense dense, bool nan, Random& random) {
  const bool first = key_is(made, "weight_at", "input");
  route(made, size, routing, first ? 1 : dense == Dense::up ? 4 : 24, random);
  const int64_t anchor = random.below(kMoeBlock - 2);
  const double range = moe_quantizers(made).front().range();
  const int most = dense == Dense::up ? 1 : 3;
  Tensor& x = made.tensors.at("x");
  double scale = 1;
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t place = i % kMoeBlock - anchor;
    if (place == 0) scale = pow2(random.between(0, 2));
    const double sign = random.sign();
    x.set_value(i, place == 0 ? range * scale : place == 1 ? 128 : sign * random.between(1, most));
  }

  // Dense sums are about 4 where they pass through the SiLU, and about 1/4 otherwise.
  const int root = exponent_of(static_cast<double>(size.hidden)) / 2;
  const int small = std::max(-8, (dense == Dense::up ? -2 : -1) - root);
  const int64_t groups = size.hidden / kMoeBlock;
  // A multiple of 13 is on no tie of an FP8 code, under a scale that is a power of two or 11 times
  // one.
  const bool avoids_ties = has_open_ties(made);
  const double flat_gate = avoids_ties ? 13.0 / 32 : 0.25;
  const double anchor_up = avoids_ties ? 11.0 / 128 : 0x1p-4;
  const auto is_flat = [&](int64_t row) { return dense == Dense::up && row < size.inner; };
  fill_weights(
      made, "w1", nan, random, [&](int64_t row) { return is_flat(row) ? -2 : small; },
      [&](int64_t row, int64_t k, Random& own) -> double {
        const int64_t place = k % kMoeBlock - anchor;
        const bool chosen = place < 2 && place >= 0 && k / kMoeBlock == row / kMoeBlock % groups;
        const bool gate = row < size.inner;
        if (row % kMoeBlock == anchor) {
          return !chosen || place != (gate ? 1 : 0) ? 0 : gate ? 0.25 : anchor_up;
        }
        if (is_flat(row)) return chosen && place == 1 ? flat_gate * own.between(1, 2) : 0;
        const double sign = sign_from(own);
        return place == 0 || place == 1 ? 0 : sign * own.between(1, 3 * most - 2) * pow2(small);
      });

  // The second product adds up every activation, or else picks one out.
  const int64_t start = random.below(size.inner);
  fill_weights(
      made, "w2", nan, random, [](int64_t) { return -4; },
      [&](int64_t row, int64_t k, Random& own) {
        const bool counts =
            dense == Dense::up ? k % kMoeBlock != anchor : k == (start + 5 * row) % size.inner;
        return counts ? sign_from(own) * 0x1p-4 : 0;
      });
  const MoeRoundings::Sum sum = moe_roundings(made).sum;
  if (sum == MoeRoundings::Sum::f32) return;
  const bool is_cut = sum == MoeRoundings::Sum::atomic_slices;
  thin_out_w2(made, size, is_cut && dense == Dense::up, random.fork(7));
  // Elsewhere the last bits of a scale show where groups cancel, which rounded slices hide.
  Tensor& scales = made.tensors.at("w2_scale");
  for (int64_t i = 0; is_cut && dense == Dense::both && i < scales.size(); ++i) {
    scales.set_value(i, scales.value(i) * (1 + random.uniform()));
  }
}

// Each expert's matrix is its rows of the first part, and then those of the next.
void store_weights(Case& made, const std::string& name, const std::vector<Operand>& parts) {
  Tensor& codes = made.tensors.at(name);
  Tensor& scales = made.tensors.at(name + "_scale");
  const int64_t count = std::ssize(parts);
  const int64_t bytes = codes.strides()[0] / count;  // of one expert in one part
  const int64_t blocks = bytes / kMoeBlock / kMoeBlock;
  for (int64_t i = 0; i < codes.shape()[0] * count; ++i) {
    const Operand& part = parts[i % count];
    std::memcpy(codes.data() + i * bytes, part.codes.data() + i / count * bytes, bytes);
    std::memcpy(scales.data() + i * blocks * sizeof(float), &part.scales[i / count * blocks],
                blocks * sizeof(float));
  }
}

void realistic(Case& made, const Size& size, Random& random) {
  route(made, size, Routing::even, 24, random);
  made.tensors["x"] =
      random_activations(dtype_key(made, "x_dtype"), size.tokens, size.hidden, random.fork(0));
  for (const std::string name : {"w1", "w2"}) {
    const Tensor& codes = made.tensors.at(name);
    const Tensor real = random_matrix(size.experts * codes.shape()[1], codes.shape()[2], 0.02, 2,
                                      Random(random.bits()));
    store_weights(made, name, {quantize(real, codes.dtype(), kMoeBlock, kMoeBlock)});
  }
}

// The probes below carry one product's own outputs, or a quantizer's codes, through the rest of the
// layer. They fill in x and the weights, for any routing in which each token has one weight that is
// not 0.

// Probes for an f16 output keep their values within a range that every step can hold.
Case short_range_contract(const Case& contract) { return moe_product_contract(contract, "f16"); }

// The experts' matrices are stacked. In the second product, each token needs a column of x.
Shape product_shape(const Size& size, size_t product) {
  if (product == 0) return {size.tokens, size.experts * size.inner, size.hidden};
  return {std::min(size.tokens, size.hidden / kMoeBlock * (kMoeBlock - 1)),
          size.experts * size.hidden, size.inner};
}

// Stacked weights, with zero codes and scales of one.
Gemm blank_product(const Case& made, const Size& size, size_t product) {
  const Case contract = short_range_contract(made);
  return gemm_operation_of(contract).blank(contract, product_shape(size, product));
}

void set_columns(Tensor& matrix, int64_t place, double value) {
  for (int64_t i = place; i < matrix.size(); i += kMoeBlock) matrix.set_value(i, value);
}

// Each row of w2 picks one activation.
void pick_activations(Case& made, const Size& size, Random& random) {
  Operand down = blank_product(made, size, 1).b;
  std::ranges::fill(down.scales, 1.25F);
  const int64_t start = random.below(size.inner);
  for (int64_t row = 0; row < size.experts * size.hidden; ++row) {
    down.codes.set_value(row * size.inner + (start + row * 127) % size.inner,
                         random.sign() * 0x1p-4);
  }
  store_weights(made, "w2", {down});
}

// Given x and the rows of `up`: the gate is a constant at which the SiLU changes nothing, taken
// from the anchor of x, and each row of w2 picks one activation.
void read_out_first(Case& made, const Size& size, const Operand& up, int64_t anchor,
                    Random& random) {
  Operand gate = blank_product(made, size, 0).b;
  for (int64_t i = anchor; i < gate.codes.size(); i += size.hidden) gate.codes.set_value(i, 0x1p-3);
  store_weights(made, "w1", {gate, up});
  pick_activations(made, size, random);
}

// Given the codes that the activations are to have: each token's x picks a column of w1 that holds
// them, under a gate of 32.
void feed_second(Case& made, const Size& size, const Tensor& codes, int64_t anchor) {
  const int64_t distinct = codes.shape()[0];
  const auto column_of = [&](int64_t token) {
    const int64_t spread = token % distinct;
    const int64_t groups = size.hidden / kMoeBlock;
    return spread % groups * kMoeBlock + (anchor + 1 + spread / groups) % kMoeBlock;
  };
  Tensor& x = made.tensors.at("x");
  for (int64_t token = 0; token < size.tokens; ++token)
    x.set_value(token * size.hidden + column_of(token), 1);
  Operand gate = blank_product(made, size, 0).b;
  Operand up = blank_product(made, size, 0).b;
  std::ranges::fill(up.scales, 0x1p-5F);
  for (int64_t row = 0; row < size.experts * size.inner; ++row) {
    for (int64_t token = 0; token < distinct; ++token) {
      gate.codes.set_value(row * size.hidden + column_of(token), 32);
      up.codes.set_code(row * size.hidden + column_of(token),
                        codes.code(token * size.inner + row % size.inner));
    }
  }
  store_weights(made, "w1", {gate, up});
}

// One place in each 128 holds the largest code over weights of zero, so that the recipe's scale is
// one and it gives the probe's codes back. The weights' scales take over those of the probe's `a`.
void fill_readout(Case& made, const Size& size, size_t product, const GemmFill& fill,
                  Random random) {
  Gemm gemm = blank_product(made, size, product);
  fill(gemm, random.fork(0));
  for (float& scale : gemm.b.scales) scale *= std::min(gemm.a.scales[0], 0x1p8F);
  const double range = moe_quantizers(made).front().range();
  const int64_t anchor = random.below(kMoeBlock);
  // An amax that may be just over F would leave a power of two in doubt.
  const Quantizer second = second_quantizer(made).variants.front();
  const bool stays_under = has_open_ties(made) && second.recipe().power != Recipe::Power::none;
  set_columns(gemm.a.codes, anchor,
              product == 0 ? range : second.range() * (stays_under ? 0.93 : 1));
  set_columns(gemm.b.codes, anchor, 0);
  Tensor& x = made.tensors.at("x");
  if (product == 0) {
    for (int64_t i = 0; i < x.size(); ++i) x.set_value(i, gemm.a.codes.value(i));
    return read_out_first(made, size, gemm.b, anchor, random);
  }
  set_columns(x, anchor, range);
  feed_second(made, size, gemm.a.codes, anchor);
  store_weights(made, "w2", {gemm.b});
}

// x lies on and beside the ties of its codes. Some groups have their amax last, and some are zero.
void fill_quantizer_probe(Case& made, const Size& size, Random random) {
  constexpr int64_t kAnchor = kMoeBlock - 1;
  Tensor& x = made.tensors["x"] =
      tied_activations(dtype_key(made, "x_dtype"), moe_quantizers(made).front(),
                       {size.tokens, size.hidden}, kMoeBlock, kAnchor, random.fork(0));
  // Every other token has another scale, with many bits; every fourth ends in a group of zeros.
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t token = i / size.hidden;
    if (token % 2 == 1 && i % kMoeBlock == kAnchor)
      x.set_value(i, x.value(i) * (1.25 + random.uniform()));
    if (token % 4 == 2 && i % size.hidden >= size.hidden - kMoeBlock) x.set_value(i, 0);
  }
  Operand up = blank_product(made, size, 0).b;
  std::ranges::fill(up.scales, 1.25F);
  for (int64_t row = 0; row < size.experts * size.inner; ++row) {
    up.codes.set_value(row * size.hidden + random.below(size.hidden), 0x1p-2);
  }
  read_out_first(made, size, up, kAnchor, random);
}

// The activations lie on the ties of their codes, with each group's amax last. Every other group of
// a token is zero, and `parity` says which.
// A token picks two columns of w1, under a gate of 32. They hold neighbouring codes, whose mean is
// a tie. Even and odd tokens pick different ones.
void fill_second_quantizer_probe(Case& made, const Size& size, int64_t parity, Random random) {
  const Quantizer quantizer = second_quantizer(made).variants.front();
  const int64_t top = nearest_code(quantizer.out(), quantizer.range());
  Tensor& x = made.tensors.at("x");
  set_columns(x, kMoeBlock - 1, moe_quantizers(made).front().range());
  for (int64_t token = 0; token < size.tokens; ++token) {
    for (const int64_t side : {0, 1}) x.set_value(token * size.hidden + token % 2 * 2 + side, 1);
  }
  Operand gate = blank_product(made, size, 0).b;
  Operand up = blank_product(made, size, 0).b;
  std::ranges::fill(up.scales, static_cast<float>(kTieScale / 64));
  const int64_t start = random.below(top);
  for (int64_t row = 0; row < size.experts * size.inner; ++row) {
    const int64_t first = row * size.hidden + (row % size.inner / kMoeBlock + parity) % 2 * 2;
    const bool last = row % kMoeBlock == kMoeBlock - 1;
    const double sign = random.sign();
    for (const int64_t side : {0, 1}) {
      gate.codes.set_value(first + side, 16);
      const int64_t code = last ? top : (start + row) % top + side;
      up.codes.set_value(first + side, sign * decode(quantizer.out(), code));
    }
  }
  store_weights(made, "w1", {gate, up});
  pick_activations(made, size, random);
}

using Fill = decltype(Probe::fill);

// `fill` gets a case with the tokens of `size`, whose inputs exist and are zero.
Probe moe_probe(const std::string& kind, const Shape& shape, const Size& size, const Fill& fill) {
  return {kind, shape, [=](Case& made, Random random) {
            find_operation("moe").add_inputs(
                made, {size.tokens, size.hidden, size.inner, size.experts, size.topk});
            fill(made, random);
            repeat_rows(made, {"x", "topk_ids", "topk_weights"}, shape[0], random.fork(1000));
          }};
}

void add_readouts(const Case& contract, const Shape& shape, const Size& size, Probes& all) {
  const auto add = [&](const std::string& kind, const Fill& fill) {
    all.push_back(moe_probe(kind, shape, size, [=](Case& made, Random random) {
      route_to_one(made, size, random.fork(1));
      fill(made, random);
    }));
  };
  // These probes of blockscale are read out of each product.
  const Names kinds{"codes-b", "scale-bits-b", "scale-sums-b", "run-precision", "sum-precision"};
  for (const size_t product : {0, 1}) {
    const ProbeSetting setting =
        probe_setting(short_range_contract(contract), product_shape(size, product), false);
    for (const ExactProbe& probe : exact_probes(setting)) {
      if (std::ranges::count(kinds, probe.kind) == 0) continue;
      std::string kind = probe.kind;
      if (kind.ends_with("-b")) kind.resize(kind.size() - 2);
      const GemmFill fill = [=](Gemm& gemm, Random random) { probe.fill(gemm, setting, random); };
      add(fmt::format("w{}-{}", product + 1, kind),
          [=](Case& made, Random random) { fill_readout(made, size, product, fill, random); });
    }
  }
  add("quantizer", [=](Case& made, Random random) { fill_quantizer_probe(made, size, random); });
  for (const int64_t parity : {0, 1}) {
    // The covering design takes one of the two, and a single group of zeros would show little.
    if (parity == 1 && size.takes_all && size.tokens * size.inner == kMoeBlock) break;
    add("second-quantizer", [=](Case& made, Random random) {
      fill_second_quantizer_probe(made, size, parity, random);
    });
  }
}

// The judge's cost follows the results of both products, for each token that differs.
Size size_at(const Shape& shape, bool is_covering) {
  Size size{shape[0], shape[1], shape[2], shape[3], shape[4], is_covering};
  const int64_t affordable = affordable_rows(shape[0], size.topk * (size.hidden + 2 * size.inner),
                                             is_covering ? 1 << 16 : 1 << 23);
  size.tokens = std::min(std::max(affordable, ceil_div(size.experts, size.topk)), shape[0]);
  size.takes_all = is_covering || size.tokens < shape[0];
  return size;
}

void add_ranges(const Shape& shape, Size size, bool is_covering, const Supports& supports,
                Probes& all) {
  const bool nan = supports.nan;
  const double limit = supports.magnitude;
  size.takes_all = true;
  const auto add = [&](const char* kind, const std::function<void(Case&)>& spread) {
    all.push_back(moe_probe(kind, shape, size, [=](Case& made, Random random) {
      exact(made, size, Routing::even, Dense::up, nan, random);
      spread(made);
    }));
  };
  const int64_t in_use = std::min(size.experts, size.tokens * size.topk);
  // The covering design takes one of these cases, and a dead expert alone would show little.
  for (int64_t first = 0; first < kExpertRanges && (in_use > 1 || !is_covering); first += in_use) {
    add("scale-range", [=](Case& made) { spread_expert_scales(made, first, limit); });
  }
  for (const bool large : {false, true}) {
    add("input-range", [=](Case& made) { spread_token_sizes(made, large, limit); });
  }
}

Probes moe_probes_at(const Plan& plan, const Shape& shape, bool is_covering) {
  const Size size = size_at(shape, is_covering);
  const bool nan = plan.supports.nan;
  Probes all;
  const auto add = [&](const char* kind, Routing routing, Dense dense) {
    all.push_back(moe_probe(kind, shape, size, [=](Case& made, Random random) {
      exact(made, size, routing, dense, nan, random);
    }));
  };
  add("positions", Routing::even, Dense::up);
  add("crowded", Routing::crowded, Dense::up);
  add("activation", Routing::even, Dense::both);
  // The listed shapes with many tokens are there for the routing.
  const bool gets_all = is_covering || !plan.shapes.empty() || size.tokens <= 64;
  if (gets_all) add_readouts(plan.blank, shape, size, all);
  all.push_back(moe_probe("realistic", shape, size,
                          [=](Case& made, Random random) { realistic(made, size, random); }));
  if (gets_all) add_ranges(shape, size, is_covering, plan.supports, all);
  return all;
}

// A model's weights take gigabytes, so each shape keeps only some of its lengths.
std::vector<ShapeList> model_experts() {
  // clang-format off
  return {
      // H and I: DeepSeek-V3, Qwen3-235B-A22B, Qwen3-30B-A3B and DeepSeek-V4.1.
      {{{48, 7168, 2048, 2, 2}, {96, 4096, 1536, 3, 2}, {512, 2048, 768, 8, 4}, {6, 5120, 2304, 2, 2}}},
      // E and topk, with any shared expert and without. Tuning tables are keyed on E and I.
      {{{512, 128, 256, 256, 8}, {48, 128, 128, 257, 9}, {192, 128, 768, 128, 8},
        {96, 128, 128, 384, 6}, {512, 128, 128, 385, 7}}},
      {{{16384, 128, 128, 512, 10}}, Level::standard, {"positions", "crowded"}},
      {{{kPastGridLimit, 128, 128, 3, 2}}},
      {{{512, 128, 1536, 128, 8}, {512, 128, 2048, 256, 8}, {512, 128, 2304, 384, 6},
        {4096, 7168, 256, 64, 8}}, Level::thorough},
      // In these, the offsets in the activations and in the weights pass 2^31.
      {{{16384, 128, 8192, 12, 10}, {2, 7168, 2048, 80, 2}}, Level::thorough}};
  // clang-format on
}

}  // namespace

// Ragged, aligned and decode shapes: M, H, I, E, topk.
ProbeTable moe_probes(const Plan& plan) {
  // clang-format off
  const std::vector<ShapeList> lists{
      {{{35, 384, 256, 5, 3}, {133, 128, 128, 7, 2}, {64, 256, 128, 4, 1}, {128, 256, 384, 2, 2},
        {1, 512, 256, 8, 4}}},
      {{{1, 7168, 256, 3, 2}, {6, 128, 128, 128, 8}, {24, 2048, 768, 4, 2}}, Level::standard},
      {{{1040, 512, 256, 16, 4}, {48, 2048, 768, 32, 8}}, Level::thorough}};
  // clang-format on
  const auto at = [&plan](bool is_covering) {
    return [=](const Shape& shape) { return moe_probes_at(plan, shape, is_covering); };
  };
  return {.groups = {{at(false), lists}},
          .covering = {.at = at(true),
                       .lead = {"positions"},
                       .ordinary = {{"M", {.min = 4}},
                                    {"H", {.min = 2 * kMoeBlock}},
                                    {"I", {.min = 2 * kMoeBlock}},
                                    {"E", {.min = 3}},
                                    {"topk", {.min = 2}}},
                       .intermediates = {{"M", "topk", 2 * Axis("I")}, {"M", "topk", "H"}},
                       .exempt = model_experts(),
                       .thorough_cap = 0x1p28}};
}

}  // namespace fp8check
