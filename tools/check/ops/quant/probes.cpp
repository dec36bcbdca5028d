// Which probes a quantizer gets.
#include "ops/quant/probes.h"

#include <fmt/format.h>

#include "core/checkpoint.h"
#include "core/covering_probes.h"
#include "core/random_data.h"
#include "fast/parallel.h"
#include "fast/quantizer.h"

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
std::vector<Quantizer> common_quantizers(const QuantContract& contract) {
  std::vector<Quantizer> common = contract.allowed();
  std::erase_if(common, [](const Quantizer& quantizer) {
    return quantizer.recipe().range > 0 || quantizer.recipe().power != Recipe::Power::none;
  });
  return common.empty() ? contract.variants_of(contract.usual) : common;
}

BlockPatterns joined(BlockPatterns first, const BlockPatterns& second) {
  extend(first, second);
  return first;
}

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
  bool rotates = false;  // the sequence repeats, until each value has been in each column
};

// Makes the probes at any shape, from lists of patterns that do not depend on it.
class QuantProbes {
 public:
  explicit QuantProbes(Plan plan) : plan_(std::move(plan)) {}

  // Every kind of probe. A shape with no rows gets as many as each kind needs.
  [[nodiscard]] Probes every_kind(const Shape& shape) const {
    Probes all;
    const Shape some{shape[0] == 0 ? 70 + contract_.height : shape[0], shape[1]};
    const Region whole = regions_of(blocks_at(some)).front();
    const int64_t size = whole.height * whole.width;
    const bool one_scale = contract_.scope == Scope::tensor;
    // Sweeps stop at about this many blocks.
    const int64_t sweep = depth() * (one_scale ? 12 : std::max<int64_t>(12, (1 << 17) / size));
    const int64_t places = one_scale ? sweep : std::max(sweep, (1 << 22) / size);
    add(all, "recipes", shape, cuts(recipes_));
    add(all, "ties", shape, cuts(all_ties_));
    add(all, "magnitudes", shape, cuts(sizes_));
    add(all, "quotients", shape, cuts(all_quotients_, sweep));
    add(all, "exponents", shape, cuts(boundaries_, sweep));
    if (contract_.height == 1) {
      add(all, "lanes", shape, cuts(joined(common_ties_, hard_)),
          {.blocks = 2 * sweep, .cases = 64, .rotates = true});
    }
    if (const Blocks blocks = blocks_at(some); blocks.count() > 1) {
      const int64_t affordable = ceil_div(depth() << 21, blocks.rows * blocks.columns);
      add(all, "blocks", some, cuts(joined(joined(common_ties_, hard_), sizes_)),
          {.cases = std::min<int64_t>(affordable, 64), .reach = Reach::block});
    }
    const int64_t by_rows = ceil_div(2 * std::max(whole.height, whole.width), whole.across);
    const bool each_row =
        shape[0] > 0 && by_rows <= std::min(Extent{}.cases, (depth() << 24) / shape[0] / shape[1]);
    const Reach reach = each_row ? Reach::row : Reach::matrix;
    extend(all, amax_positions(shape, {.blocks = places, .reach = reach}));
    extend(all, ends(some));
    if (const Blocks blocks = blocks_at(some); blocks.down > 1 && blocks.across > 1) {
      all.push_back(of_patterns("zeros", blocks, [](int64_t i, int64_t) {
        return i % 3 == 1 ? BlockPattern{.amax = 0.0F, .values = {0}, .sign = 1} : BlockPattern{};
      }));
    }
    if (plan_.supports.nan) {
      add(all, "nan", shape, nans(whole.height == 1 ? places / 2 : sweep / 2));
      add(all, "infinity", shape, [&](int64_t height, int64_t width) {
        BlockPatterns infinities = marks(height, width, 1, INFINITY);
        infinities.front() = marks(height, width, 1, -INFINITY).front();
        return spaced(infinities);
      });
    }
    all.push_back(realistic(some));
    return all;
  }

  // One case of each sort, since libraries switch kernels by shape.
  [[nodiscard]] Probes at_edge(const Shape& shape) const {
    constexpr Extent kOne{.cases = 1};
    Probes all = amax_positions(shape, kOne);
    extend(all, ends(shape));
    const Blocks blocks = blocks_at(shape);
    if (blocks.rows * blocks.columns == 1) return all;
    add(all, "ties", shape, cuts(common_ties_), kOne);
    add(all, "quotients", shape, cuts(hard_), kOne);
    if (blocks.count() == 1) return all;
    add(all, "magnitudes", shape, cuts(sizes_), kOne);
    if (hard_.empty() || !contract_.declared) {
      add(all, "exponents", shape, cuts(boundaries_, blocks.count()), kOne);
    }
    if (plan_.supports.nan) add(all, "nan", shape, nans(blocks.count()), kOne);
    return all;
  }

  [[nodiscard]] Probes at_model_shape(const Shape& shape) const {
    Probes all = amax_positions(shape, {.cases = 1});
    extend(all, ends(shape));
    all.push_back(realistic(shape));
    return all;
  }

  [[nodiscard]] Probes amax_positions(const Shape& shape, const Extent& extent) const {
    const int64_t most = shape[0] == 0
                             ? extent.blocks
                             : std::min(extent.blocks, extent.cases * blocks_at(shape).count());
    const auto sequence = [&](int64_t rows, int64_t width) { return positions(rows, width, most); };
    Probes all;
    add(all, "positions", shape, sequence, extent);
    return all;
  }

  // In two cases, each block has its amax at each end, and is once far smaller than its neighbours,
  // whose other ends are large too. The large ones exceed any scale_ub.
  [[nodiscard]] Probes ends(const Shape& shape) const {
    const int high = std::isinf(contract_.amax_limit) ? 7 : exponent_of(contract_.amax_limit) + 7;
    const auto probe = [&](Place end, Place other_end, int64_t parity) {
      return of_patterns("ends", blocks_at(shape), [=](int64_t i, int64_t j) {
        const bool large = (i + j) % 2 == parity;
        BlockPattern pattern{.amax = {}, .place = end, .binade = large ? high : high - 14};
        if (large) pattern.mark = {other_end, 1.0F};
        return pattern;
      });
    };
    return {probe(kLastPlace, kFirstPlace, 0), probe(kFirstPlace, kLastPlace, 1)};
  }

  [[nodiscard]] Probe realistic(const Shape& wanted) const {
    const Shape shape = plan_.fit(wanted);
    return of_values("realistic", shape, std::bind_front(random_matrix, shape[0], shape[1], 1, 20));
  }

  [[nodiscard]] Probes of_weight(const Weight& weight) const {
    const Shape& whole = weight.values.shape();
    const Shape shape =
        plan_.fit({std::max<int64_t>(plan_.round_down("M", std::min<int64_t>(whole[0], 2048)), 1),
                   std::max<int64_t>(plan_.round_down("K", whole[1]), 1)});
    if (shape[0] > whole[0] || shape[1] > whole[1]) return {};
    return {of_values("checkpoint", shape,
                      [weight, shape](Random) { return weight.dequantized(shape[0], shape[1]); })};
  }

 private:
  [[nodiscard]] Blocks blocks_at(const Shape& wanted) const {
    return contract_.blocks(plan_.fit(wanted));
  }

  // With plain blocks between them, which NaN and Inf must not reach.
  [[nodiscard]] BlockPatterns spaced(const BlockPatterns& patterns) const {
    BlockPatterns all;
    for (const BlockPattern& pattern : patterns) {
      if (all.size() % 3 == 1 && contract_.scope != Scope::tensor) all.push_back({1.0F});
      all.push_back(pattern);
    }
    return all;
  }

  [[nodiscard]] PatternSequence nans(int64_t most) const {
    return [this, most](int64_t height, int64_t width) {
      BlockPatterns all = marks(height, width, most, NAN);
      // A signalling NaN is fair only if NaN must spread: a right maximum may ignore a quiet one
      // and pass that on.
      const bool must_spread = std::ranges::all_of(contract_.allowed(), [](const Quantizer& one) {
        return one.recipe().nan_amax == Recipe::NanAmax::spreads;
      });
      if (must_spread) {
        // The NaN next to Inf, which signals. An f16 x gets a quiet one all the same.
        const uint32_t bits = contract_.in == Dtype::bf16 ? 0x7F810000 : 0x7F800001;
        const BlockPatterns signalling = marks(height, width, most, std::bit_cast<float>(bits));
        for (size_t i = 2; i < all.size(); i += 3) all[i] = signalling[i];
      }
      return spaced(all);
    };
  }

  [[nodiscard]] int64_t depth() const { return int64_t{1} << static_cast<int>(plan_.level); }

  static PatternSequence cuts(BlockPatterns patterns, int64_t most = kAll) {
    patterns.resize(std::min(std::ssize(patterns), most));
    return [patterns = std::move(patterns), most](int64_t height, int64_t width) {
      return cut(patterns, height * width, most);
    };
  }

  // Most libraries take only whole groups, so a kernel with no recipe may refuse the others.
  [[nodiscard]] std::string why_optional(int64_t columns) const {
    const bool promised = contract_.promises_partial_groups() || !plan_.shapes.empty();
    if (promised || columns % contract_.width == 0) return "";
    return fmt::format(
        "K is not a multiple of the group; if the kernel takes only whole groups, declare its "
        "recipe, or say supports={{\"K\": {0}}} or --supports K={0}",
        contract_.width);
  }

  [[nodiscard]] Probe of_patterns(const char* kind, const Blocks& blocks, Picker pick) const {
    const auto fill = [contract = contract_, blocks, pick = std::move(pick)](Case& made,
                                                                             Random random) {
      fill_blocks(made, contract, blocks, pick, random);
    };
    return {kind, {blocks.rows, blocks.columns}, fill, false, why_optional(blocks.columns)};
  }

  // The blocks of each region take their sequence's patterns in turn, over as many cases as that
  // needs.
  void add(Probes& all, const char* kind, Shape shape, const PatternSequence& sequence,
           const Extent& extent = {}) const {
    const auto wanted = [&](const Region& region, const BlockPatterns& patterns) {
      return std::min(std::ssize(patterns) * (extent.rotates ? region.width : 1), extent.blocks);
    };
    if (shape[0] == 0) {
      const Region row = regions_of(blocks_at({contract_.height, shape[1]})).front();
      const int64_t count = wanted(row, sequence(row.height, row.width));
      if (count == 0) return;
      shape[0] = contract_.height * ceil_div(count, row.across);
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
      const auto pick = [regions, sequences, number, extent](int64_t i, int64_t j) {
        size_t at = 0;
        while (!regions[at].holds(i, j)) ++at;
        const Region& region = regions[at];
        const BlockPatterns& patterns = (*sequences)[at];
        const int64_t first = number * step_of(extent.reach, region);
        const int64_t index = first + (i - region.top) * region.across + j - region.left;
        BlockPattern pattern = patterns[index % std::ssize(patterns)];
        if (extent.rotates)
          pattern.shift = index / std::ssize(patterns) + index % std::ssize(patterns) * 11;
        return pattern;
      };
      all.push_back(of_patterns(kind, blocks, pick));
    }
  }

  [[nodiscard]] Probe of_values(const char* kind, const Shape& shape,
                                std::function<Tensor(Random)> make) const {
    const auto fill = [contract = contract_, make = std::move(make)](Case& made, Random random) {
      const Tensor& x = made.tensors["x"] = rounded_tensor(contract.in, make(random));
      if (!contract.is_static) return;
      // Calibrated on other data, so that the largest values clip.
      const float amax = fast::block_amaxes(x, contract.blocks(x.shape()))[0].value;
      add_scale(made, std::max(amax, 1e-3F) * 0.7F / static_cast<float>(largest(contract.out)));
    };
    return {kind, shape, fill, false, why_optional(shape[1])};
  }

  Plan plan_;
  QuantContract contract_{plan_.blank};
  BlockPatterns recipes_ = distinguishing_inputs(contract_);
  BlockPatterns all_ties_ = ties(contract_, contract_.allowed());
  BlockPatterns common_ties_ = ties(contract_, common_quantizers(contract_));
  BlockPatterns hard_ = hard_quotients(contract_, common_quantizers(contract_));
  BlockPatterns all_quotients_ = joined(hard_, quotients(contract_, contract_.allowed()));
  BlockPatterns sizes_ = magnitudes(contract_);
  BlockPatterns boundaries_ = exponents(contract_);
};

// Each edge is ragged alone and with the other. Rows and groups pass each layout's tile, and
// between every two powers of two of M some shape has groups enough for amax in every position,
// with either sign.
std::vector<Shape> edge_shapes(const QuantContract& contract) {
  const int64_t w = contract.width;
  if (contract.scope == Scope::tensor) return {{1, 1}, {3, 13}, {128, 128}, {130, 1031}};
  if (contract.scope == Scope::token) {
    return {{1, 1}, {1, 128}, {14, 13}, {130, 128}, {130, 129}, {17, 7168}, {5, 18433}};
  }
  if (contract.height > 1) {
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
  const QuantContract contract(plan.blank);
  const auto maker = std::make_shared<const QuantProbes>(plan);
  ProbeTable table{{}, [maker](const Weight& weight, size_t) { return maker->of_weight(weight); }};
  const auto add_group = [&](auto probes_at, const ShapeList& list) {
    // The first has every kind, and so is the one for the user's shapes.
    table.groups.push_back({std::bind_front(probes_at, maker), {list}, table.groups.empty()});
  };
  add_group(&QuantProbes::every_kind,
            {{contract.scope == Scope::tensor  ? Shape{9, 167}
              : contract.scope == Scope::token ? Shape{0, 263}
                                               : Shape{0, 5 * contract.width}}});
  // Each of a wave's 64 lanes holds amax once.
  if (contract.scope == Scope::tensor) {
    add_group([](const auto& from, const Shape& at) { return from->amax_positions(at, {64}); },
              {{{4, 192}}});
  }
  add_group(&QuantProbes::at_edge, {edge_shapes(contract)});
  // Each range of M has a partial group, which is unlike the group before it and the next row's.
  if (contract.scope == Scope::group && contract.height == 1) {
    ShapeList partial;
    for (const int64_t m : {1, 2, 4, 7, 14, 24, 35, 100, 130, 257, 600, 1283}) {
      partial.shapes.push_back({m, 2 * contract.width + 13});
    }
    add_group(&QuantProbes::ends, partial);
  }
  ShapeList models{{{1, 7168}, {6, 5120}, {192, 2048}, {576, 1536}}, Level::standard};
  if (plan.level == Level::thorough)
    models.shapes.insert(models.shapes.end(), {{2112, 7168}, {4099, 512}});
  add_group(&QuantProbes::at_model_shape, models);
  const int64_t group = contract.scope == Scope::group ? contract.width : 128;
  table.covering = {
      .lead = {"positions"},
      .ordinary = {{"M", {.min = contract.scope == Scope::group ? contract.height + 1 : 2}},
                   {"K", {group, 2 * group}}},
      .exempt = {{{{kPastGridLimit, 2 * group}}}}};
  return table;
}

}  // namespace fp8check
