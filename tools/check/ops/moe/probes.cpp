// Inputs on which both products and both quantizers of a mixture of experts are exact. The judge
// does not take that on trust: it computes exactness from the data.
#include "ops/moe/probes.h"

#include <fmt/format.h>

#include <numeric>

#include "core/contract.h"
#include "core/plan.h"
#include "core/random_data.h"
#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "ops/moe/readout.h"
#include "ops/moe/tensors.h"

namespace fp8check {
namespace {

struct Size {
  int64_t tokens, hidden, inner, experts, topk;
};

enum class Routing : uint8_t {
  even,
  crowded  // one expert gets every token, and half of the others get none
};

// Which factor of the activation is a dense sum.
enum class Dense : uint8_t { up, both };

// Each token takes distinct experts, in any order. Weights have `bits` significant bits.
void route(Case& made, const Size& size, Routing routing, int bits, Random& random) {
  std::vector<int64_t> pool(size.experts);
  std::iota(pool.begin(), pool.end(), 0);
  const auto draw = [&](int64_t from, int64_t count) {
    for (int64_t i = from; i < count; ++i) {
      std::swap(pool[i], pool[i + random.below(std::ssize(pool) - i)]);
    }
  };
  const bool crowded = routing == Routing::crowded;
  draw(0, size.experts);
  if (crowded) pool.resize(std::max(size.topk, size.experts / 2));
  Tensor ids(Dtype::int32, {size.tokens, size.topk});
  Tensor weights(Dtype::f32, ids.shape());
  for (int64_t token = 0; token < size.tokens; ++token) {
    draw(crowded ? 1 : 0, size.topk);
    for (int64_t slot = 0; slot < size.topk; ++slot) {
      const int64_t i = token * size.topk + slot;
      ids.set_code(i, pool[(slot + token) % size.topk]);
      const auto digits = static_cast<double>((1 << (bits - 1)) + random.below(1 << (bits - 1)));
      weights.set_value(i, digits * pow2(1 - bits - static_cast<int>((i + token) % 2)));
    }
  }
  made.tensors["topk_ids"] = ids;
  made.tensors["topk_weights"] = weights;
}

// Only one of each token's experts counts, so that no other hides its low bits.
void route_to_one(Case& made, const Size& size, Random random) {
  route(made, size, Routing::even, 1, random);
  Tensor& weights = made.tensors.at("topk_weights");
  for (int64_t i = 0; i < weights.size(); ++i) {
    weights.set_value(i, i % size.topk == i / size.topk % size.topk ? 1 : 0);
  }
}

// Weights [E,rows,k] with the values value(row, column, random), under scales that are 2^unit(row)
// times a random small power of two. An expert that no token takes holds NaN if `poison`.
template <class Unit, class Value>
void add_weights(Case& made, const std::string& name, const Shape& shape, bool poison,
                 Random& random, Unit unit, Value value) {
  const Dtype dtype = dtype_key(made, "w_dtype");
  Tensor codes(dtype, shape);
  const int64_t across = shape[2] / kMoeBlock;
  Tensor scales(Dtype::f32, {shape[0], shape[1] / kMoeBlock, across});
  for (int64_t i = 0; i < scales.size(); ++i) {
    scales.set_value(i, pow2(unit(i / across * kMoeBlock % shape[1]) + random.between(-1, 2)));
  }
  std::vector<bool> used(shape[0], !poison);
  const Tensor& ids = made.tensors.at("topk_ids");
  for (int64_t i = 0; i < ids.size(); ++i) used[ids.code(i)] = true;
  const Random base(random.bits());
  fast::parallel_for(shape[0] * shape[1], [&](int64_t line) {
    Random own = base.fork(line);
    for (int64_t k = 0; k < shape[2]; ++k) {
      const double scale = scales.value(line / kMoeBlock * across + k / kMoeBlock);
      codes.set_value(line * shape[2] + k,
                      used[line / shape[1]] ? value(line % shape[1], k, own) / scale : NAN);
    }
  });
  made.tensors[name] = codes;
  made.tensors[name + "_scale"] = scales;
}

// In each 128 of x, one element is F times a power of two, which is then the scale, and the next is
// a constant. In each 128 activations, one is made of just those two, and plays the same part. The
// weights of all other sums are zero there.
void exact(Case& made, const Size& size, Routing routing, Dense dense, bool nan, Random& random) {
  const bool first = made.keys.at("weight_at") == "input";
  route(made, size, routing, first ? 1 : dense == Dense::up ? 4 : 24, random);
  const int64_t anchor = random.below(kMoeBlock - 2);
  const double range = moe_quantizers(made).front().range();
  const int most = dense == Dense::up ? 1 : 3;
  Tensor x(dtype_key(made, "x_dtype"), {size.tokens, size.hidden});
  double scale = 1;
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t place = i % kMoeBlock - anchor;
    if (place == 0) scale = pow2(random.between(0, 2));
    const double sign = random.sign();
    x.set_value(i, place == 0 ? range * scale : place == 1 ? 128 : sign * random.between(1, most));
  }
  made.tensors["x"] = x;

  // Dense sums are about 4 where they pass through the SiLU, and about 1/4 otherwise.
  const int root = exponent_of(static_cast<double>(size.hidden)) / 2;
  const int small = std::max(-8, (dense == Dense::up ? -2 : -1) - root);
  const int64_t groups = size.hidden / kMoeBlock;
  const auto is_flat = [&](int64_t row) { return dense == Dense::up && row < size.inner; };
  add_weights(
      made, "w1", {size.experts, 2 * size.inner, size.hidden}, nan, random,
      [&](int64_t row) { return is_flat(row) ? -2 : small; },
      [&](int64_t row, int64_t k, Random& own) -> double {
        const int64_t place = k % kMoeBlock - anchor;
        const bool chosen = k / kMoeBlock == row / kMoeBlock % groups;
        const bool gate = row < size.inner;
        if (row % kMoeBlock == anchor) {
          return !chosen || place != (gate ? 1 : 0) ? 0 : gate ? 0.25 : 0x1p-4;
        }
        if (is_flat(row)) return chosen && place == 1 ? 0.25 * own.between(1, 2) : 0;
        const double sign = own.sign();
        return place == 0 || place == 1 ? 0 : sign * own.between(1, 3 * most - 2) * pow2(small);
      });

  // The second product adds up every activation, or else picks one out.
  const int64_t start = random.below(size.inner);
  add_weights(
      made, "w2", {size.experts, size.hidden, size.inner}, nan, random, [](int64_t) { return -4; },
      [&](int64_t row, int64_t k, Random& own) {
        const bool counts =
            dense == Dense::up ? k % kMoeBlock != anchor : k == (start + 5 * row) % size.inner;
        return counts ? own.sign() * 0x1p-4 : 0;
      });
}

void realistic(Case& made, const Size& size, Random& random) {
  route(made, size, Routing::even, 24, random);
  made.tensors["x"] =
      random_activations(dtype_key(made, "x_dtype"), size.tokens, size.hidden, random.fork(0));
  const auto add = [&](const std::string& name, int64_t rows, int64_t k) {
    const Operand weights =
        quantize(random_matrix(size.experts * rows, k, 0.02, 2, Random(random.bits())),
                 dtype_key(made, "w_dtype"), kMoeBlock, kMoeBlock);
    made.tensors[name] = weights.codes.view(weights.codes.dtype(), {size.experts, rows, k});
    made.tensors[name + "_scale"] = Tensor::copy_of(
        Dtype::f32, {size.experts, rows / kMoeBlock, k / kMoeBlock}, weights.scales.data());
  };
  add("w1", 2 * size.inner, size.hidden);
  add("w2", size.hidden, size.inner);
}

void add_readouts(const Case& contract, const Shape& shape, const Size& size, Probes& all) {
  for (const Readout& readout : readouts_for(contract, shape)) {
    std::string kind = readout.probe.kind;
    if (kind.ends_with("-b")) kind.resize(kind.size() - 2);
    all.push_back(
        {fmt::format("w{}-{}", readout.product + 1, kind), shape, [=](Case& made, Random random) {
           route_to_one(made, size, random.fork(1));
           fill_readout(made, shape, readout, random);
         }});
  }
  all.push_back({"quantizer", shape, [=](Case& made, Random random) {
                   route_to_one(made, size, random.fork(1));
                   fill_quantizer_probe(made, shape, random);
                 }});
  for (const int64_t turn : {0, 1}) {
    all.push_back({"second-quantizer", shape, [=](Case& made, Random random) {
                     route_to_one(made, size, random.fork(1));
                     fill_second_quantizer_probe(made, shape, turn, random);
                   }});
  }
}

Probes moe_probes_at(const Plan& plan, const Shape& shape) {
  const Size size{shape[0], shape[1], shape[2], shape[3], shape[4]};
  Probes all;
  const auto add = [&](const char* kind, Routing routing, Dense dense) {
    all.push_back({kind, shape, [=, nan = plan.supports.nan](Case& made, Random random) {
                     exact(made, size, routing, dense, nan, random);
                   }});
  };
  add("positions", Routing::even, Dense::up);
  add("crowded", Routing::crowded, Dense::up);
  add("activation", Routing::even, Dense::both);
  // The default shapes with many tokens are there for the routing.
  if (!plan.shapes.empty() || size.tokens <= 64) add_readouts(plan.blank, shape, size, all);
  all.push_back(
      {"realistic", shape, [=](Case& made, Random random) { realistic(made, size, random); }});
  return all;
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
  return {{{[plan](const Shape& shape) { return moe_probes_at(plan, shape); }, lists}}};
}

}  // namespace fp8check
