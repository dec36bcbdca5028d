// Which probes a row operation gets.
#include "core/contract.h"
#include "core/plan.h"
#include "numerics/format_traits.h"
#include "ops/quant/probes/fill_blocks.h"
#include "ops/rowwise/operation.h"

namespace fp8check {
namespace {

constexpr int64_t kMostRepeats = 32;

// Kernels choose their code by alignment and by the number of rows.
std::vector<Shape> shapes_for(Level level) {
  std::vector<Shape> shapes{{35, 1003}, {130, 72}, {64, 1024}, {1, 4096}, {1, 7}, {12, 7168}};
  if (level != Level::quick) {
    shapes.insert(shapes.end(), {{1, 7168}, {1040, 128}, {48, 5120}, {6, 18433}, {192, 768}});
  }
  if (level == Level::thorough) shapes.insert(shapes.end(), {{512, 2048}, {3, 65536}, {4099, 33}});
  return shapes;
}

// Values over 3 or so saturate.
void add_clipping_scale(Case& made, Random& random) {
  const double range = largest(dtype_key(made, "out_dtype"));
  add_scale(made, static_cast<float>((2.5 + random.uniform()) / range));
}

}  // namespace

std::vector<Probe> RowOperation::quantizer_probes(QuantContract setting, Dtype dtype,
                                                  const Shape& shape, int64_t most) const {
  setting.in = dtype;
  std::vector<Probe> all;
  const auto add = [&](const char* kind, const Blocks& blocks, const BlockPatterns& patterns,
                       int64_t limit) {
    const int64_t cases = std::min(ceil_div(std::ssize(patterns), blocks.count()), limit);
    const auto deck = std::make_shared<const BlockPatterns>(patterns);
    for (int64_t number = 0; number < cases; ++number) {
      const Picker pick = [deck, blocks, number](int64_t i, int64_t j) {
        return (*deck)[((number * blocks.down + i) * blocks.across + j) % std::ssize(*deck)];
      };
      all.push_back({kind, shape, [this, setting, blocks, shape, pick](Case& made, Random random) {
                       fill_blocks(made, setting, blocks, pick, random.fork(0));
                       carry(made, shape, Tensor(made.tensors.at("x")), random);
                     }});
    }
  };
  const Blocks row = setting.blocks(1, shape[1]);
  const int64_t width = std::min(row.width, shape[1]);
  add("ties", row, cut(ties(setting, setting.variants_of(setting.usual)), width, INT32_MAX), most);
  if (setting.is_static) return all;
  const Blocks blocks = setting.blocks(shape[0], shape[1]);
  // Where amax can visit every column, it does so with both signs.
  const int64_t limit = most * blocks.count() >= width ? 2 * most : most;
  add("positions", blocks, positions(1, width, limit * blocks.count()), limit);
  for (const Place& end : {Place{0, 0}, Place{-1, -1}}) {
    add("ends", blocks, {BlockPattern{.amax = {}, .place = end}}, 1);
  }
  return all;
}

std::vector<Probe> RowOperation::probes(const Plan& plan) const {
  if (plan.checkpoint) throw Error(name() + " takes no weights from a checkpoint");
  Supports supports = plan.supports;
  const std::optional<QuantContract> setting = setting_of(plan.blank);
  if (setting) {
    Range& length = supports.dimensions[dimensions().back()];
    length = narrowed(length, setting->needs_whole_groups() ? setting->width : 1);
    for (const Shape& shape : plan.shapes) std::ignore = setting->blocks(shape[0], shape[1]);
  }
  const std::vector<Kind> sorts = kinds();
  std::vector<Probe> all;
  for (int round = 0; round < (plan.level == Level::thorough ? 10 : 1); ++round) {
    const Level level = round == 0 ? plan.level : Level::standard;
    for (const Shape& wanted : plan.shapes.empty() ? shapes_for(level) : plan.shapes) {
      const Shape shape = fit_shape(wanted, dimensions(), supports);
      // A small shape that the user gives needs several cases to meet every rounding.
      const int64_t most = plan.shapes.empty() ? 1 : kMostRepeats;
      const int64_t repeats = std::min(ceil_div(1 << 13, shape[0] * shape[1]), most);
      for (int64_t i = 0; i < repeats * std::ssize(sorts); ++i) {
        const Kind& kind = sorts[i / repeats];
        if (kind.has_nan && !supports.nan) continue;
        all.push_back({kind.name, shape, [shape, fill = kind.fill](Case& made, Random random) {
                         fill(made, shape, random);
                         if (made.keys.at("quant") == "static") add_clipping_scale(made, random);
                       }});
      }
      if (!setting) continue;
      std::ranges::move(quantizer_probes(*setting, dtype_key(plan.blank, "x_dtype"), shape, most),
                        std::back_inserter(all));
    }
  }
  return all;
}

}  // namespace fp8check
