// Which probes a quantizer gets.
#include "ops/quant/probes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/checkpoint.h"
#include "core/plan.h"
#include "core/random_data.h"
#include "fast/parallel.h"
#include "fast/quantizer.h"
#include "numerics/format_traits.h"
#include "ops/quant/probes/distinguishing.h"
#include "ops/quant/probes/fill_blocks.h"

namespace fp8check {
namespace {

constexpr int64_t kAll = INT32_MAX;

Tensor rounded_tensor(Dtype dtype, const Tensor& values) {
  Tensor x(dtype, values.shape());
  const int64_t k = x.shape()[1];
  fast::parallel_for(x.shape()[0], [&](int64_t row) {
    for (int64_t i = row * k; i < (row + 1) * k; ++i) {
      x.set_code(i, encode(dtype, values.value(i), Rounding::nearest_even, Overflow::saturate));
    }
  });
  return x;
}

// The recipes that most kernels follow, if none is declared.
std::vector<Quantizer> common_quantizers(const QuantContract& setting) {
  std::vector<Quantizer> common = setting.allowed();
  std::erase_if(common, [](const Quantizer& quantizer) {
    return quantizer.recipe().range > 0 || quantizer.recipe().power != Recipe::Power::none;
  });
  return common.empty() ? setting.variants_of(setting.usual) : common;
}

BlockPatterns joined(BlockPatterns first, const BlockPatterns& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// The lists that do not depend on a shape.
struct Repertoire {
  explicit Repertoire(const QuantContract& setting)
      : recipes(distinguishing_inputs(setting)),
        all_ties(ties(setting, setting.allowed())),
        common_ties(ties(setting, common_quantizers(setting))),
        hard(hard_quotients(setting, common_quantizers(setting))),
        all_quotients(joined(hard, quotients(setting, setting.allowed()))),
        sizes(magnitudes(setting)),
        boundaries(exponents(setting)) {}

  BlockPatterns recipes, all_ties, common_ties, hard, all_quotients, sizes, boundaries;
};

// The patterns for blocks of a height and a width, each of which fits in one.
using PatternSequence = std::function<BlockPatterns(int64_t, int64_t)>;

// What meets the whole of a sequence: the matrix, each row of blocks, or each block.
enum class Reach : uint8_t { matrix, row, block };

// How far the sequence moves on from one case to the next.
int64_t step_of(Reach reach, const Region& region) {
  return reach == Reach::block ? 1 : region.across * (reach == Reach::row ? 1 : region.down);
}

// How much of a sequence is used.
struct Extent {
  int64_t blocks = kAll;
  int64_t cases = 256;  // only a shape with very few blocks needs more
  Reach reach = Reach::matrix;
  bool turns = false;  // the sequence repeats, until each value has been in each column
};

// Makes the probes at a shape. Each public function adds some, and take() hands them over.
class QuantProbes {
 public:
  explicit QuantProbes(const Plan& plan) : plan_(plan), setting_(plan.blank), lists_(setting_) {}

  // Every kind of probe. A shape with no rows gets as many as each kind needs.
  void add_all(const Shape& shape) {
    const Shape some{shape[0] == 0 ? 70 + setting_.height : shape[0], shape[1]};
    const Region whole = regions_of(blocks_at(some)).front();
    const int64_t size = whole.height * whole.width;
    const bool one_scale = setting_.scope == Scope::tensor;
    // Sweeps stop at about this many blocks.
    const int64_t sweep = depth() * (one_scale ? 12 : std::max<int64_t>(12, (1 << 17) / size));
    const int64_t places = one_scale ? sweep : std::max(sweep, (1 << 22) / size);
    add("recipes", shape, cuts(lists_.recipes));
    add("ties", shape, cuts(lists_.all_ties));
    add("magnitudes", shape, cuts(lists_.sizes));
    add("quotients", shape, cuts(lists_.all_quotients, sweep));
    add("exponents", shape, cuts(lists_.boundaries, sweep));
    if (setting_.height == 1) {
      add("lanes", shape, cuts(joined(lists_.common_ties, lists_.hard)),
          {.blocks = 2 * sweep, .cases = 64, .turns = true});
    }
    if (const Blocks blocks = blocks_at(some); blocks.count() > 1) {
      const int64_t affordable = ceil_div(depth() << 21, blocks.rows * blocks.columns);
      add("blocks", some, cuts(joined(joined(lists_.common_ties, lists_.hard), lists_.sizes)),
          {.cases = std::min<int64_t>(affordable, 64), .reach = Reach::block});
    }
    const int64_t by_rows = ceil_div(2 * std::max(whole.height, whole.width), whole.across);
    const bool each_row =
        shape[0] > 0 && by_rows <= std::min(Extent{}.cases, (depth() << 24) / shape[0] / shape[1]);
    add_positions(shape, {.blocks = places, .reach = each_row ? Reach::row : Reach::matrix});
    add_ends(some);
    if (const Blocks blocks = blocks_at(some); blocks.down > 1 && blocks.across > 1) {
      add_case("zeros", blocks, [](int64_t i, int64_t) {
        return i % 3 == 1 ? BlockPattern{.amax = 0.0F, .values = {0}, .sign = 1} : BlockPattern{};
      });
    }
    if (plan_.supports.nan) {
      add("nan", shape, nans(whole.height == 1 ? places / 2 : sweep / 2));
      add("infinity", shape, [&](int64_t height, int64_t width) {
        BlockPatterns infinities = marks(height, width, 1, INFINITY);
        infinities.front() = marks(height, width, 1, -INFINITY).front();
        return spaced(infinities);
      });
    }
    add_realistic(some);
  }

  // One case of each sort, since libraries switch kernels by shape.
  void add_edge(const Shape& shape) {
    constexpr Extent kOne{.cases = 1};
    add_positions(shape, kOne);
    add_ends(shape);
    const Blocks blocks = blocks_at(shape);
    if (blocks.rows * blocks.columns == 1) return;
    add("ties", shape, cuts(lists_.common_ties), kOne);
    add("quotients", shape, cuts(lists_.hard), kOne);
    if (blocks.count() == 1) return;
    add("magnitudes", shape, cuts(lists_.sizes), kOne);
    if (lists_.hard.empty() || !setting_.declared) {
      add("exponents", shape, cuts(lists_.boundaries, blocks.count()), kOne);
    }
    if (plan_.supports.nan) add("nan", shape, nans(blocks.count()), kOne);
  }

  void add_positions(const Shape& shape, const Extent& extent) {
    const int64_t most = shape[0] == 0
                             ? extent.blocks
                             : std::min(extent.blocks, extent.cases * blocks_at(shape).count());
    add(
        "positions", shape,
        [&](int64_t height, int64_t width) { return positions(height, width, most); }, extent);
  }

  // In two cases, each block has its amax at each end, and is once far smaller than its neighbours,
  // whose other ends are large too. The large ones exceed any scale_ub.
  void add_ends(const Shape& shape) {
    const Blocks blocks = blocks_at(shape);
    const int high = std::isinf(setting_.amax_limit) ? 7 : exponent_of(setting_.amax_limit) + 7;
    for (const int64_t turn : {0, 1}) {
      add_case("ends", blocks, [turn, high](int64_t i, int64_t j) {
        constexpr Place kLast{0, 0};
        constexpr Place kFirst{-1, -1};
        const bool large = (i + j + turn) % 2 == 0;
        BlockPattern pattern{
            .amax = {}, .place = turn == 0 ? kLast : kFirst, .binade = large ? high : high - 14};
        if (large) pattern.mark = {turn == 0 ? kFirst : kLast, 1.0F};
        return pattern;
      });
    }
  }

  void add_realistic(const Shape& wanted) {
    const Shape shape = plan_.fit(wanted);
    add_real("realistic", shape,
             [shape](Random random) { return random_matrix(shape[0], shape[1], 1, 20, random); });
  }

  void add_weight(const Weight& weight) {
    const Shape& whole = weight.values.shape();
    const Shape shape =
        plan_.fit({std::max<int64_t>(plan_.round_down("M", std::min<int64_t>(whole[0], 2048)), 1),
                   std::max<int64_t>(plan_.round_down("K", whole[1]), 1)});
    if (shape[0] > whole[0] || shape[1] > whole[1]) return;
    add_real("checkpoint", shape,
             [weight, shape](Random) { return weight.dequantized(shape[0], shape[1]); });
  }

  // Most libraries take only whole groups, so a kernel with no recipe may refuse the others.
  Probes take() {
    const bool all_promised = setting_.promises_partial_groups() || !plan_.shapes.empty();
    const std::string why = fmt::format(
        "K is not a multiple of the group; if the kernel takes only whole groups, declare its "
        "recipe, or say supports={{\"K\": {0}}} or --supports K={0}",
        setting_.width);
    for (Probe& probe : probes_) {
      if (!all_promised && probe.shape[1] % setting_.width != 0) probe.optional = why;
    }
    return std::exchange(probes_, {});
  }

 private:
  [[nodiscard]] Blocks blocks_at(const Shape& wanted) const {
    const Shape shape = plan_.fit(wanted);
    return setting_.blocks(shape[0], shape[1]);
  }

  // With plain blocks between them, which NaN and Inf must not reach.
  [[nodiscard]] BlockPatterns spaced(const BlockPatterns& patterns) const {
    BlockPatterns all;
    for (const BlockPattern& pattern : patterns) {
      if (all.size() % 3 == 1 && setting_.scope != Scope::tensor) all.push_back({1.0F});
      all.push_back(pattern);
    }
    return all;
  }

  [[nodiscard]] PatternSequence nans(int64_t most) const {
    return [this, most](int64_t height, int64_t width) {
      BlockPatterns all = marks(height, width, most, NAN);
      if (nan_must_spread()) {
        // The NaN next to Inf, which signals. An f16 x gets a quiet one all the same.
        const uint32_t bits = setting_.in == Dtype::bf16 ? 0x7F810000 : 0x7F800001;
        const BlockPatterns signalling = marks(height, width, most, std::bit_cast<float>(bits));
        for (size_t i = 2; i < all.size(); i += 3) all[i] = signalling[i];
      }
      return spaced(all);
    };
  }

  // Only then is a signalling NaN fair: a right maximum may ignore a quiet one and pass that on.
  [[nodiscard]] bool nan_must_spread() const {
    return std::ranges::all_of(setting_.allowed(), [](const Quantizer& one) {
      return one.recipe().nan_amax == Recipe::NanAmax::spreads;
    });
  }

  [[nodiscard]] int64_t depth() const { return int64_t{1} << static_cast<int>(plan_.level); }

  static PatternSequence cuts(BlockPatterns patterns, int64_t most = kAll) {
    patterns.resize(std::min(std::ssize(patterns), most));
    return [patterns = std::move(patterns), most](int64_t height, int64_t width) {
      return cut(patterns, height * width, most);
    };
  }

  void add_case(const std::string& kind, const Blocks& blocks, Picker pick) {
    const auto fill = [setting = setting_, blocks, pick = std::move(pick)](Case& made,
                                                                           Random random) {
      fill_blocks(made, setting, blocks, pick, random);
    };
    probes_.push_back({kind, {blocks.rows, blocks.columns}, fill});
  }

  // The blocks of each region take their sequence's patterns in turn, over as many cases as that
  // needs.
  void add(const std::string& kind, Shape shape, const PatternSequence& sequence,
           const Extent& extent = {}) {
    const auto wanted = [&](const Region& region, const BlockPatterns& patterns) {
      return std::min(std::ssize(patterns) * (extent.turns ? region.width : 1), extent.blocks);
    };
    if (shape[0] == 0) {
      const Region row = regions_of(blocks_at({setting_.height, shape[1]})).front();
      const int64_t count = wanted(row, sequence(row.height, row.width));
      if (count == 0) return;
      shape[0] = setting_.height * ceil_div(count, row.across);
    }
    const Blocks blocks = blocks_at(shape);
    const std::vector<Region> regions = regions_of(blocks);
    const auto sequences = std::make_shared<std::vector<BlockPatterns>>();
    int64_t cases = 0;
    for (const Region& region : regions) {
      const BlockPatterns& patterns =
          sequences->emplace_back(sequence(region.height, region.width));
      if (patterns.empty()) return;
      const int64_t needed = ceil_div(wanted(region, patterns), step_of(extent.reach, region));
      // A ragged edge has few blocks, and may not multiply the cases of a large shape.
      const int64_t affordable = (depth() << 22) / (blocks.rows * blocks.columns);
      cases = std::max(cases, cases == 0 ? needed : std::min(needed, affordable));
    }
    for (int64_t number = 0; number < std::min(cases, extent.cases); ++number) {
      add_case(kind, blocks, [regions, sequences, number, extent](int64_t i, int64_t j) {
        size_t at = 0;
        while (!regions[at].holds(i, j)) ++at;
        const Region& region = regions[at];
        const BlockPatterns& patterns = (*sequences)[at];
        const int64_t first = number * step_of(extent.reach, region);
        const int64_t turn = first + (i - region.top) * region.across + j - region.left;
        BlockPattern pattern = patterns[turn % std::ssize(patterns)];
        if (extent.turns)
          pattern.shift = turn / std::ssize(patterns) + turn % std::ssize(patterns) * 11;
        return pattern;
      });
    }
  }

  void add_real(const std::string& kind, const Shape& shape, std::function<Tensor(Random)> make) {
    probes_.push_back(
        {kind, shape, [setting = setting_, make = std::move(make)](Case& made, Random random) {
           const Tensor& x = made.tensors["x"] = rounded_tensor(setting.in, make(random));
           if (!setting.is_static) return;
           // Calibrated on other data, so that the largest values clip.
           const Amax amax = fast::block_amaxes(x, setting.blocks(x.shape()[0], x.shape()[1]))[0];
           add_scale(made,
                     std::max(amax.value, 1e-3F) * 0.7F / static_cast<float>(largest(setting.out)));
         }});
  }

  Plan plan_;
  QuantContract setting_;
  Repertoire lists_;
  Probes probes_;
};

// Each edge is ragged alone and with the other. Rows and groups pass each layout's tile, and
// between every two powers of two of M some shape has groups enough for amax in every position,
// with either sign.
std::vector<Shape> edge_shapes(const QuantContract& setting) {
  const int64_t w = setting.width;
  if (setting.scope == Scope::tensor) return {{1, 1}, {3, 13}, {128, 128}, {130, 1031}};
  if (setting.scope == Scope::token) {
    return {{1, 1}, {1, 128}, {14, 13}, {130, 128}, {130, 129}, {17, 7168}, {5, 18433}};
  }
  if (setting.height > 1) {
    return {{1, 1},
            {w, w},
            {w + 1, 2 * w},
            {2 * w, w + 1},
            {3 * w - 1, 2 * w + 13},
            {5, 9 * w},
            {24, std::min<int64_t>(w, 128) * w},
            {1, 33 * w}};
  }
  return {{1, 1},       {1, w},      {14, 13},     {2, 2 * w},       {1, 257 * w},
          {2, 128 * w}, {4, 65 * w}, {7, 37 * w},  {14, 19 * w},     {24, 11 * w},
          {35, 9 * w},  {64, 4 * w}, {100, 3 * w}, {130, 2 * w + 1}, {257, 2 * w - 1},
          {600, w},     {1283, w}};
}

}  // namespace

ProbeTable quantizer_probes(const Plan& plan) {
  const QuantContract setting(plan.blank);
  const auto maker = std::make_shared<QuantProbes>(plan);
  ProbeTable table{{}, [maker](const Weight& weight, size_t) {
                     maker->add_weight(weight);
                     return maker->take();
                   }};
  const auto add_group = [&](const std::function<void(QuantProbes&, const Shape&)>& add,
                             const ShapeList& list) {
    const auto at = [maker, add](const Shape& shape) {
      add(*maker, shape);
      return maker->take();
    };
    table.groups.push_back({at, {list}, table.groups.empty()});  // the first has every kind
  };
  add_group(&QuantProbes::add_all,
            {{setting.scope == Scope::tensor  ? Shape{9, 167}
              : setting.scope == Scope::token ? Shape{0, 263}
                                              : Shape{0, 5 * setting.width}}});
  // Each of a wave's 64 lanes holds amax once.
  if (setting.scope == Scope::tensor) {
    add_group([](QuantProbes& probes, const Shape& shape) { probes.add_positions(shape, {64}); },
              {{{4, 192}}});
  }
  add_group(&QuantProbes::add_edge, {edge_shapes(setting)});
  // Each range of M has a partial group, which is unlike the group before it and the next row's.
  if (setting.scope == Scope::group && setting.height == 1) {
    ShapeList partial;
    for (const int64_t m : {1, 2, 4, 7, 14, 24, 35, 100, 130, 257, 600, 1283}) {
      partial.shapes.push_back({m, 2 * setting.width + 13});
    }
    add_group(&QuantProbes::add_ends, partial);
  }
  ShapeList models{{{1, 7168}, {6, 5120}, {192, 2048}, {576, 1536}}, Level::standard};
  if (plan.level == Level::thorough)
    models.shapes.insert(models.shapes.end(), {{2112, 7168}, {4099, 512}});
  add_group(
      [](QuantProbes& probes, const Shape& shape) {
        probes.add_positions(shape, {.cases = 1});
        probes.add_ends(shape);
        probes.add_realistic(shape);
      },
      models);
  return table;
}

}  // namespace fp8check
