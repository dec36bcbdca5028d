// Which probes a row operation gets.
#include "ops/quant/probes.h"

#include "core/covering_probes.h"
#include "ops/rowwise/operation.h"

namespace fp8check {
namespace {

constexpr int64_t kMostRepeats = 32;

// Values over about 3 * 2^exponent saturate.
void add_clipping_scale(Case& made, int exponent, Random& random) {
  const double range = largest(dtype_key(made, "out_dtype"));
  add_scale(made, static_cast<float>((2.5 + random.uniform()) / range * pow2(exponent)));
}

// The same probes at a shape with more rows.
Probes with_repeated_rows(Probes probes, const Shape& shape) {
  for (Probe& probe : probes) {
    probe.shape = shape;
    probe.fill = [fill = probe.fill, rows = shape[0]](Case& made, Random random) {
      fill(made, random);
      repeat_rows(made, {"x", "residual"}, rows, random.fork(1000));
    };
  }
  return probes;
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

Probes RowOperation::range_probes(const RowCase& blank, const Shape& shape) const {
  const bool is_static = blank.quant && blank.quant->is_static;
  Probes all;
  const auto add = [&](int of_all, const std::vector<int>& of_rows) {
    all.push_back({"scale-range", shape, [=, this](Case& made, Random random) {
                     const int64_t start = random.below(std::ssize(of_rows));
                     const auto of_row = [&](int64_t row) {
                       return of_rows[(start + row) % std::ssize(of_rows)];
                     };
                     fill_at_size(made, shape, of_all, of_row, random);
                     if (is_static) add_clipping_scale(made, of_all, random);
                   }});
  };
  const bool is_short = blank.dtype == Dtype::f16 || blank.weight_dtype == Dtype::f16;
  add(is_short ? 12 : 122, {0});
  // A static scale stays normal. Without one, F / amax overflows.
  const int least = is_static ? exponent_of(largest(blank.quant->out)) - 126 : -122;
  add(is_short ? -14 : least, {0});
  // On both sides of each recipe's floor. A static quantizer would make them all zero.
  if (is_static) return all;
  add(0, is_short ? std::vector{-6, -9, -12}
                  : std::vector{-7, -12, -17, -22, -29, -36, -76, -106, 60});
  return all;
}

Probes RowOperation::probes_at(const Plan& plan, const Shape& whole, bool is_covering) const {
  const Shape shape{affordable_rows(whole[0], whole[1], is_covering ? 1 << 17 : 1 << 25), whole[1]};
  // A small shape that the user gives needs several cases to meet every rounding.
  const int64_t most = plan.shapes.empty() ? 1 : kMostRepeats;
  const int64_t repeats = std::min(ceil_div(1 << 13, shape[0] * shape[1]), most);
  const RowCase blank(plan.blank);
  const bool is_static = blank.quant && blank.quant->is_static;
  Probes all;
  for (const Kind& kind : kinds(blank)) {
    if (is_covering && (shape[0] < kind.least_rows || shape[1] < kind.least_columns)) continue;
    const auto fill = [shape, kind, is_static](Case& made, Random random) {
      kind.fill(made, shape, random);
      if (is_static) add_clipping_scale(made, 0, random);
    };
    all.insert(all.end(), repeats, {kind.name, shape, fill, kind.has_nan});
  }
  if (blank.quant) extend(all, quantizer_probes(blank, shape, most));
  extend(all, range_probes(blank, shape));
  return with_repeated_rows(std::move(all), whole);
}

// Kernels choose their code by alignment and by the number of rows.
ProbeTable RowOperation::probes(const Plan& plan) const {
  const auto at = [&](bool is_covering) {
    return [=, this](const Shape& shape) { return probes_at(plan, shape, is_covering); };
  };
  const std::vector<ShapeList> lists{
      {{{35, 1003}, {130, 72}, {64, 1024}, {1, 4096}, {1, 7}, {12, 7168}}},
      {{{1, 7168}, {1040, 128}, {48, 5120}, {6, 18433}, {192, 768}}, Level::standard},
      {{{512, 2048}, {3, 65536}, {4099, 33}}, Level::thorough}};
  // The hidden and intermediate sizes of DeepSeek and Qwen3 models, in decode and in prefill.
  ShapeList exempt{{{kPastGridLimit, 128}}};
  for (const int64_t length : {768, 1024, 1536, 2048, 2304, 3072, 4096, 5120, 7168, 18432}) {
    for (const int64_t tokens : {6, 512}) exempt.shapes.push_back({tokens, length});
  }
  return {.groups = {{at(false), lists}},
          .covering = {
              .at = at(true),
              .lead = {"integers", "curve"},  // each operation has one of them
              .ordinary = {{"M", {.min = 2}}, {plan.signature.dimensions.back().name, {128, 256}}},
              .exempt = {exempt},
              .thorough_cap = 0x1p28}};
}

}  // namespace fp8check
