// Which probes a quantizer gets, and how their motifs are laid out in a shape.
#include "ops/quant/probes.h"

#include <algorithm>
#include <cmath>

#include "fast/parallel.h"
#include "fast/quantizer.h"
#include "format_traits.h"
#include "io/checkpoint.h"
#include "ops/gemm/realistic.h"
#include "ops/quant/motifs.h"
#include "plan.h"

namespace fp8check {
namespace {

constexpr int64_t kAll = INT32_MAX;

Tensor rounded(Dtype dtype, const Tensor& values) {
  Tensor x(dtype, values.shape());
  const int64_t k = x.shape()[1];
  fast::parallel_for(x.shape()[0], [&](int64_t row) {
    for (int64_t i = row * k; i < (row + 1) * k; ++i) {
      x.set_code(i, encode(dtype, values.value(i), Rounding::nearest_even, Overflow::saturate));
    }
  });
  return x;
}

void add_scale(Case& made, float scale) {
  made.tensors["scale"] = Tensor::copy_of(Dtype::f32, {1}, &scale);
}

// Cuts motifs into those that fit in one block, beside their amax.
Motifs cut(const Motifs& motifs, int64_t block_size) {
  const int64_t room = std::max<int64_t>(block_size - 1, 1);
  Motifs cuts;
  for (const Motif& motif : motifs) {
    const int64_t count = std::ssize(motif.values);
    for (int64_t first = 0; first == 0 || first < count; first += room) {
      const auto begin = motif.values.begin() + first;
      cuts.push_back({motif.amax,
                      {begin, begin + std::min(room, count - first)},
                      motif.scale,
                      motif.marked,
                      motif.place});
    }
  }
  return cuts;
}

// Fills a block, and returns its amax.
float paint(Tensor& x, const fast::Tile& block, const Motif& motif, Random random) {
  const Dtype dtype = x.dtype();
  // Beside NaN and Inf it is a power of two, whose scale few recipes disagree on.
  const double mantissa = motif.marked ? 1 : 1 + random.uniform();
  const float amax = motif.amax.value_or(nudged(dtype, mantissa * pow2(random.between(-8, 8)), 0));
  const int64_t marked = !motif.place
                             ? -1
                             : (block.rows - 1 - motif.place->first % block.rows) * block.columns +
                                   block.columns - 1 - motif.place->second % block.columns;
  const int64_t peak = motif.place && !motif.marked ? marked : random.below(block.size());
  const int64_t count = std::ssize(motif.values);
  int64_t next = random.below(count);
  for (int64_t i = 0; i < block.size(); ++i) {
    const double value = i == marked && motif.marked ? *motif.marked
                         : i == peak                 ? amax * random.sign()
                         : count > 0                 ? motif.values[next++ % count]
                                                     : amax * (random.uniform() - 0.5) / 2;
    x.set_value((block.row + i / block.columns) * x.shape()[1] + block.column + i % block.columns,
                value);
  }
  return amax;
}

// The blocks that are as large as any in the matrix.
struct WholeBlocks {
  int64_t height, width, down, across;

  explicit WholeBlocks(const Blocks& blocks)
      : height(std::min(blocks.height, blocks.rows)),
        width(std::min(blocks.width, blocks.columns)),
        down(blocks.rows / height),
        across(blocks.columns / width) {}
};

// Whole blocks take motifs in turn from `first`. So do the blocks along each ragged edge.
void fill(Case& made, const QuantSetting& setting, const Blocks& blocks, const Motifs& motifs,
          int64_t first, Random random) {
  const WholeBlocks whole(blocks);
  Tensor x(setting.in, {blocks.rows, blocks.columns});
  fast::parallel_for(blocks.count(), [&](int64_t block) {
    const int64_t i = block / blocks.across;
    const int64_t j = block % blocks.across;
    const int64_t turn = j >= whole.across ? i : i >= whole.down ? j : i * whole.across + j;
    const Motif& motif = motifs[(first + turn) % std::ssize(motifs)];
    const fast::Tile tile{i * blocks.height, j * blocks.width,
                          std::min(blocks.height, blocks.rows - i * blocks.height),
                          std::min(blocks.width, blocks.columns - j * blocks.width)};
    const float amax = paint(x, tile, motif, random.fork(block));
    if (setting.is_static) {
      add_scale(made,
                motif.scale > 0 ? motif.scale : amax / static_cast<float>(largest(setting.out)));
    }
  });
  made.tensors["x"] = x;
}

class Planner {
 public:
  explicit Planner(const Plan& plan)
      : plan_(plan),
        setting_(plan.blank),
        supports_(plan.supports),
        separators_(separators(setting_)) {
    for (const Shape& shape : plan.shapes) (void)setting_.blocks(shape[0], shape[1]);
    // Most libraries take whole groups only, so others are tried only where a recipe promises them.
    const bool ragged = setting_.height != 1 || setting_.width == 0 || !plan.shapes.empty() ||
                        (setting_.declared && !setting_.needs_whole_groups());
    if (!ragged) supports_.dimensions["K"] = narrowed(supports_.dimensions["K"], setting_.width);
  }

  // Every kind of probe. A shape with no rows gets as many as each kind needs.
  void add_all(const Shape& shape) {
    const WholeBlocks whole(blocks_at({shape[0] == 0 ? setting_.height : shape[0], shape[1]}));
    // Sweeps stop at about this many blocks.
    constexpr std::array<int64_t, 3> kDepth{1, 2, 4};
    const int64_t size = whole.height * whole.width;
    const int64_t sweep =
        kDepth[static_cast<size_t>(plan_.level)] *
        (setting_.scope == Scope::tensor ? 12 : std::max<int64_t>(12, (1 << 17) / size));
    const int64_t lanes =
        setting_.scope == Scope::tensor ? sweep : std::max(sweep, (1 << 21) / size);
    add("recipes", shape, separators_, kAll);
    add("ties", shape, ties(setting_), kAll);
    add("magnitudes", shape, magnitudes(setting_), kAll);
    add("quotients", shape, quotients(setting_), sweep);
    add("exponents", shape, exponents(setting_), sweep);
    add("positions", shape, positions(whole.height, whole.width, lanes, {}), kAll);
    if (supports_.nan) {
      const int64_t nan_lanes = whole.height == 1 ? lanes : sweep / 2;
      add("nan", shape, spaced(positions(whole.height, whole.width, nan_lanes, NAN)), kAll);
      Motifs infinities = positions(whole.height, whole.width, 1, INFINITY);
      infinities.front().marked = -INFINITY;
      add("infinity", shape, spaced(infinities), kAll);
    }
    add_realistic({shape[0] == 0 ? 70 + setting_.height : shape[0], shape[1]});
  }

  void add_edge(const Shape& shape) {
    const WholeBlocks whole(blocks_at(shape));
    const int64_t count = setting_.scope == Scope::tensor ? 3 : whole.down * whole.across;
    add("positions", shape, positions(whole.height, whole.width, count, {}), count);
  }

  void add_realistic(const Shape& wanted) {
    add_real("realistic", fitted(wanted),
             [in = setting_.in, shape = fitted(wanted)](Random random) {
               return realistic_input(in, shape, random);
             });
  }

  void add_checkpoint() {
    constexpr std::array<size_t, 3> kWeights{2, 6, 48};
    const size_t before = probes_.size();
    for (const Weight& weight :
         plan_.checkpoint->varied(kWeights[static_cast<size_t>(plan_.level)])) {
      const auto cropped = [&](int axis, const char* name, int64_t most) {
        const int64_t length = std::min(weight.values.shape()[axis], most);
        return length - length % supports_.dimensions[name].multiple;
      };
      const Shape shape = fitted({cropped(0, "M", 2048), cropped(1, "K", kAll)});
      if (shape[0] > weight.values.shape()[0] || shape[1] > weight.values.shape()[1]) continue;
      add_real("checkpoint", shape, [in = setting_.in, weight, shape](Random) {
        return rounded(in, weight.dequantized(shape[0], shape[1]));
      });
    }
    if (probes_.size() == before)
      throw Error("the checkpoint's weights are too small for this kernel");
  }

  std::vector<Probe> finish() { return std::move(probes_); }

 private:
  [[nodiscard]] Shape fitted(const Shape& shape) const {
    return fit_shape(shape, {"M", "K"}, supports_);
  }
  [[nodiscard]] Blocks blocks_at(const Shape& wanted) const {
    const Shape shape = fitted(wanted);
    return setting_.blocks(shape[0], shape[1]);
  }

  // With plain blocks between them, which NaN and Inf must not reach.
  [[nodiscard]] Motifs spaced(const Motifs& motifs) const {
    Motifs all;
    for (const Motif& motif : motifs) {
      if (all.size() % 3 == 1 && setting_.scope != Scope::tensor) all.push_back({1.0F});
      all.push_back(motif);
    }
    return all;
  }

  // As many cases as hold the first `most` blocks of the motifs.
  void add(const std::string& kind, Shape shape, const Motifs& motifs, int64_t most) {
    // Only a shape with very few blocks needs more.
    constexpr int64_t kMostCases = 200;
    if (motifs.empty()) return;
    const bool grows = shape[0] == 0;
    if (grows) shape[0] = setting_.height;
    const WholeBlocks first(blocks_at(shape));
    const auto cuts = std::make_shared<const Motifs>(cut(motifs, first.height * first.width));
    const int64_t count = std::min(std::ssize(*cuts), most);
    if (grows) shape[0] *= ceil_div(count, first.across);
    const Blocks blocks = blocks_at(shape);
    const WholeBlocks whole(blocks);
    const int64_t each = whole.down * whole.across;
    for (int64_t start = 0; start < std::min(count, kMostCases * each); start += each) {
      probes_.push_back({kind,
                         {blocks.rows, blocks.columns},
                         [setting = setting_, blocks, cuts, start](Case& made, Random random) {
                           fill(made, setting, blocks, *cuts, start, random);
                         }});
    }
  }

  void add_real(const std::string& kind, const Shape& shape, std::function<Tensor(Random)> make) {
    probes_.push_back(
        {kind, shape, [setting = setting_, make = std::move(make)](Case& made, Random random) {
           const Tensor& x = made.tensors["x"] = make(random);
           if (!setting.is_static) return;
           // Calibrated on other data, so that the largest values clip.
           const Amax amax = fast::block_amaxes(x, setting.blocks(x.shape()[0], x.shape()[1]))[0];
           add_scale(made,
                     std::max(amax.value, 1e-3F) * 0.7F / static_cast<float>(largest(setting.out)));
         }});
  }

  const Plan& plan_;
  QuantSetting setting_;
  Supports supports_;
  Motifs separators_;
  std::vector<Probe> probes_;
};

// Each edge is ragged alone and with the other. Rows and groups pass each layout's tile.
std::vector<Shape> edge_shapes(const QuantSetting& setting) {
  const int64_t w = setting.width;
  if (setting.scope == Scope::tensor) return {{1, 1}, {3, 13}, {128, 128}, {130, 1031}};
  if (setting.scope == Scope::token) {
    return {{1, 1}, {1, 128}, {14, 13}, {130, 128}, {130, 129}, {17, 7168}, {5, 18433}};
  }
  if (setting.height > 1) {
    return {{1, 1}, {w, w}, {w + 1, 2 * w}, {2 * w, w + 1}, {3 * w - 1, 2 * w + 13}, {5, 9 * w}};
  }
  return {{1, 1},       {1, w},       {14, 13},         {2, 2 * w},   {33, 3 * w},
          {130, w + 1}, {130, 9 * w}, {130, 2 * w - 1}, {257, 4 * w}, {3, 7168}};
}

}  // namespace

Tensor realistic_input(Dtype dtype, const Shape& shape, Random random) {
  return rounded(dtype, random_matrix(shape[0], shape[1], 1, 20, random));
}

std::vector<Probe> quantizer_probes(const Plan& plan) {
  const QuantSetting setting(plan.blank);
  Planner planner(plan);
  const Shape own = setting.scope == Scope::tensor  ? Shape{9, 167}
                    : setting.scope == Scope::token ? Shape{0, 263}
                                                    : Shape{0, 5 * setting.width};
  std::vector<Shape> model_shapes{{1, 7168}, {6, 5120}, {192, 2048}, {576, 1536}};
  if (plan.level == Level::thorough)
    model_shapes.insert(model_shapes.end(), {{2112, 7168}, {4099, 512}});
  for (int round = 0; round < (plan.level == Level::thorough ? 10 : 1); ++round) {
    for (const Shape& shape : plan.shapes) planner.add_all(shape);
    if (!plan.shapes.empty()) continue;
    planner.add_all(own);
    for (const Shape& shape : edge_shapes(setting)) planner.add_edge(shape);
    if (plan.level == Level::quick) continue;
    for (const Shape& shape : model_shapes) {
      planner.add_edge(shape);
      planner.add_realistic(shape);
    }
  }
  if (plan.checkpoint) planner.add_checkpoint();
  return planner.finish();
}

}  // namespace fp8check
