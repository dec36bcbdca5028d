// Which probes a row operation gets.
#include "ops/quant/probes.h"

#include "ops/rowwise/operation.h"

namespace fp8check {
namespace {

constexpr int64_t kMostRepeats = 32;

// Values over 3 or so saturate.
void add_clipping_scale(Case& made, Random& random) {
  const double range = largest(dtype_key(made, "out_dtype"));
  add_scale(made, static_cast<float>((2.5 + random.uniform()) / range));
}

}  // namespace

Probes RowOperation::quantizer_probes(const RowCase& blank, const Shape& shape,
                                      int64_t most) const {
  QuantContract contract = blank.quant_contract();
  contract.in = blank.dtype;
  Probes all;
  const auto add = [&](const char* kind, const Blocks& blocks, const BlockPatterns& patterns,
                       int64_t limit) {
    const int64_t cases = std::min(ceil_div(std::ssize(patterns), blocks.count()), limit);
    const auto sequence = std::make_shared<const BlockPatterns>(patterns);
    for (int64_t number = 0; number < cases; ++number) {
      const Picker pick = [sequence, blocks, number](int64_t i, int64_t j) {
        const int64_t index = (number * blocks.down + i) * blocks.across + j;
        return (*sequence)[index % std::ssize(*sequence)];
      };
      all.push_back({kind, shape, [this, contract, blocks, shape, pick](Case& made, Random random) {
                       fill_blocks(made, contract, blocks, pick, random.fork(0));
                       carry(made, shape, Tensor(made.tensors.at("x")), random);
                     }});
    }
  };
  const Blocks row = contract.blocks({1, shape[1]});
  const int64_t width = std::min(row.width, shape[1]);
  add("ties", row, cut(ties(contract, contract.variants_of(contract.usual)), width, INT32_MAX),
      most);
  if (contract.is_static) return all;
  const Blocks blocks = contract.blocks(shape);
  // Where amax can visit every column, it does so with both signs.
  const int64_t limit = most * blocks.count() >= width ? 2 * most : most;
  add("positions", blocks, positions(1, width, limit * blocks.count()), limit);
  for (const Place& end : {kLastPlace, kFirstPlace}) {
    add("ends", blocks, {BlockPattern{.amax = {}, .place = end}}, 1);
  }
  return all;
}

Probes RowOperation::probes_at(const Plan& plan, const Shape& shape) const {
  // A small shape that the user gives needs several cases to meet every rounding.
  const int64_t most = plan.shapes.empty() ? 1 : kMostRepeats;
  const int64_t repeats = std::min(ceil_div(1 << 13, shape[0] * shape[1]), most);
  const RowCase blank(plan.blank);
  const bool is_static = blank.quant && blank.quant->is_static;
  Probes all;
  for (const Kind& kind : kinds()) {
    const auto fill = [shape, kind, is_static](Case& made, Random random) {
      kind.fill(made, shape, random);
      if (is_static) add_clipping_scale(made, random);
    };
    all.insert(all.end(), repeats, {kind.name, shape, fill, kind.has_nan});
  }
  if (blank.quant) extend(all, quantizer_probes(blank, shape, most));
  return all;
}

// Kernels choose their code by alignment and by the number of rows.
ProbeTable RowOperation::probes(const Plan& plan) const {
  return {{{[this, plan](const Shape& shape) { return probes_at(plan, shape); },
            {{{{35, 1003}, {130, 72}, {64, 1024}, {1, 4096}, {1, 7}, {12, 7168}}},
             {{{1, 7168}, {1040, 128}, {48, 5120}, {6, 18433}, {192, 768}}, Level::standard},
             {{{512, 2048}, {3, 65536}, {4099, 33}}, Level::thorough}}}}};
}

}  // namespace fp8check
