// Which probes a GEMM gets, at which shapes.
#include <set>

#include "core/contract.h"
#include "core/plan.h"
#include "numerics/format_traits.h"
#include "ops/gemm/operation.h"
#include "ops/gemm/probes/large.h"
#include "ops/gemm/probes/realistic.h"
#include "quant/layout.h"
#include "units/parametric_unit.h"

namespace fp8check {
namespace {

// Every kind of probe runs at these, since kernels choose their code by alignment and by M.
std::vector<Shape> complete_shapes(Level level) {
  // clang-format off
  std::vector<Shape> shapes{
      {35, 264, 672}, {130, 136, 288},  // ragged
      {256, 128, 256}, {64, 128, 384},  // aligned
      {1, 256, 1024}, {8, 128, 4096},   // decode
      {2, 520, 160},                    // wide
      {3, 40, 416}, {16, 32, 512}, {24, 32, 392}, {100, 16, 400}, {520, 8, 384},  // other M
      {12, 40, 96}};                    // one block
  // clang-format on
  if (level != Level::quick) shapes.insert(shapes.end(), {{1040, 128, 384}, {4, 144, 7168}});
  if (level == Level::thorough) shapes.insert(shapes.end(), {{3, 1030, 4129}, {260, 520, 2048}});
  return shapes;
}

// Each edge is ragged alone and with the others.
std::vector<Shape> edge_shapes() {
  std::vector<Shape> shapes{
      {1, 1, 1},       {1, 128, 128},   {2, 256, 256},  {128, 128, 128},  //
      {17, 256, 384},  {65, 128, 256},                                    // M alone
      {64, 129, 256},  {16, 576, 512},                                    // N alone
      {64, 128, 129},  {32, 256, 192},  {8, 128, 31},                     // K alone
      {3, 130, 160},   {257, 257, 417}, {300, 7, 1088},                   // all three
      {1100, 24, 160}, {3, 4200, 160},                                    // many tiles
      {64, 128, 1152},                  // nine blocks split unevenly
      {4, 8, 161},                      // one element in the last block of 32
      {5, 144, 7264},  {4, 32, 18432},  // long K
  };
  // Each range of M meets the edge of a block of N, a tail of K and, where K may be split, a long
  // K.
  for (const int64_t m : {1, 2, 4, 7, 13, 27, 50, 70, 140, 270, 520, 1030}) {
    shapes.push_back({m, 136, 144});
    if (m < 128) shapes.push_back({m, 8, 4128});
  }
  // A pipeline of some depth has its own code for each count of blocks, with and without a tail.
  for (int64_t blocks = 4; blocks <= 14; ++blocks) {
    shapes.push_back({4, 8, blocks * kPromotion});
    shapes.push_back({4, 8, blocks * kPromotion + 16 * (1 + blocks % 7)});
  }
  return shapes;
}

// Linear layers of DeepSeek and Qwen3 models, from decode to prefill.
std::vector<Shape> model_shapes(Level level, const std::vector<Shape>& more) {
  std::vector<Shape> shapes{
      {1, 576, 7168}, {6, 512, 5120}, {48, 1856, 1280}, {192, 2048, 768}, {512, 1024, 1024}};
  shapes.insert(shapes.end(), more.begin(), more.end());
  if (level == Level::thorough) {
    shapes.insert(shapes.end(), {{1, 7168, 2048},
                                 {12, 2112, 7168},
                                 {24, 1536, 7168},
                                 {96, 1856, 5120},
                                 {255, 4096, 1536},
                                 {512, 576, 7168},
                                 {1025, 2560, 2048},
                                 {4096, 512, 1024},
                                 {64, 1024, 18432}});
  }
  return shapes;
}

// How many turns a probe may take at a shape, beyond those that it always gets. Making and reading
// an operand's code costs about as much as 16 multiply-adds.
int64_t affordable_turns(const Shape& shape, bool chosen) {
  const auto length = [&](int axis) { return static_cast<double>(shape.end()[axis]); };
  const double cost = (shape.size() > 3 ? length(-4) : 1) * length(-1) *
                      (length(-3) * length(-2) + 16 * (length(-3) + length(-2)));
  return static_cast<int64_t>(std::min((chosen ? 0x1p30 : 0x1p24) / cost, 32.0));
}

class Planner {
 public:
  Planner(const GemmOperation& operation, const Plan& plan)
      : operation_(operation), plan_(plan), supports_(plan.supports) {
    for (const Shape& shape : plan.shapes) {
      operation.check_weights(plan.blank, shape.end()[-2], shape.back());
    }
    supports_.dimensions["K"] = narrowed(supports_.dimensions["K"], operation.traits().k_multiple);
    if (parse_layout(plan.blank.keys.at("b_layout")) == Layout::preshuffle_16x16) {
      supports_.dimensions["N"] = narrowed(supports_.dimensions["N"], 16);
      supports_.dimensions["K"] = narrowed(supports_.dimensions["K"], 32);
    }
  }

  // The exact probes of these kinds, or of all.
  void add_exact(const Shape& wanted, const std::set<std::string>& kinds = {}) {
    const ScaleBlocks blocks = operation_.scale_blocks(plan_.blank);
    const Shape whole = fitted(wanted);
    const Shape shape = core_shape(whole, blocks, Data::exact);
    ProbeSetting setting = probe_setting(plan_.blank, shape, supports_.nan);
    const int64_t affordable = affordable_turns(whole, !plan_.shapes.empty());
    for (const ExactProbe& probe : exact_probes(setting)) {
      if (!kinds.empty() && !kinds.contains(probe.kind)) continue;
      const int64_t turns = std::clamp(affordable, probe.least_turns, probe.turns);
      for (setting.turn = 0; setting.turn < turns; ++setting.turn) {
        add_repeating(probe.kind, whole, Data::exact,
                      [fill = probe.fill, setting](Gemm& gemm, Case&, Random random) {
                        fill(gemm, setting, random);
                      });
      }
    }
  }

  void add_realistic(const Shape& wanted) {
    add_repeating("realistic", fitted(wanted), Data::realistic,
                  [kind = scale_kind()](Gemm& gemm, Case&, Random random) {
                    fill_realistically(gemm, kind, nullptr, random);
                  });
    if (may_hide_late_promotion(fitted(wanted))) {
      add_repeating("promotion", fitted(wanted), Data::realistic,
                    [](Gemm& gemm, Case&, Random random) { fill_to_show_promotion(gemm, random); });
    }
    const std::optional<Unit> unit = demanded_unit(plan_.blank);
    if (!unit || unit->evidence == Evidence::assumed || !is_fp8(dtype_key(plan_.blank, "a_dtype")))
      return;
    add_repeating("unit", fitted(wanted), Data::realistic,
                  [kind = scale_kind()](Gemm& gemm, Case&, Random random) {
                    fill_to_show_the_unit(gemm, kind, random);
                  });
  }

  // Large weights are cropped, as they are where the kernel takes only some lengths.
  void add_checkpoint() {
    constexpr std::array<size_t, 3> kWeights{2, 6, 48};
    constexpr std::array<int64_t, 3> kMostRows{512, 2048, 8192};
    constexpr std::array<int64_t, 3> kTokens{48, 1, 130};
    const auto level = static_cast<size_t>(plan_.level);
    const size_t before = probes_.size();
    const int64_t batch = is_batched() ? fitted({1, 1, 1}, 2)[0] : 1;  // shares the weight's rows
    for (const Weight& weight : plan_.checkpoint->varied(kWeights[level])) {
      const size_t turn = probes_.size() - before;
      const int64_t m = plan_.shapes.empty() ? kTokens[turn % kTokens.size()]
                                             : plan_.shapes[turn % plan_.shapes.size()].end()[-3];
      const int64_t n = std::min(weight.values.shape()[0], kMostRows[level]);
      const int64_t k = weight.values.shape()[1];
      const Shape shape = fitted({m, cropped(n / batch, "N"), cropped(k, "K")}, batch);
      if (shape.end()[-2] < 1 || batch * shape.end()[-2] > n || shape.back() > k) continue;
      add("checkpoint", shape,
          [weight, kind = scale_kind()](Gemm& gemm, Case& made, Random random) {
            fill_realistically(gemm, kind, &weight, random);
            made.notes["source"] = "weights: " + weight.name;
          });
    }
    if (probes_.size() == before)
      throw Error("the checkpoint's weights are too small for this kernel");
  }

  [[nodiscard]] bool is_batched() const {
    return operation_.traits().batches && plan_.blank.keys.at("batched") == "true";
  }

  std::vector<Probe> finish() { return std::move(probes_); }

 private:
  [[nodiscard]] ScaleKind scale_kind() const { return operation_.scale_blocks(plan_.blank).kind; }
  // No exact probe shows a narrow unit that is emptied every 256, and a few realistic outputs may
  // not either. Only a unit that has a model can be replayed to show it.
  [[nodiscard]] bool may_hide_late_promotion(const Shape& shape) const {
    constexpr int64_t kFewOutputs = 4096;
    const ProbeSetting setting = probe_setting(plan_.blank, shape, false);
    const Unit unit = default_unit(plan_.blank);
    return is_fp8(setting.operands) && needs_promotion(unit) &&
           unit.evidence != Evidence::assumed && setting.contract.promoted &&
           setting.contract.partials == Dtype::f32 && setting.groups == 1 &&
           setting.k > 2 * kPromotion && setting.m * setting.n <= kFewOutputs;
  }
  // A batched contract gives a batch to a shape that has none.
  [[nodiscard]] Shape fitted(Shape shape, int64_t batch = 3) const {
    if (is_batched() && shape.size() == 3) shape.insert(shape.begin(), batch);
    return fit_shape(shape, operation_.dimensions(), supports_);
  }
  int64_t cropped(int64_t length, const std::string& dimension) {
    return length - length % supports_.dimensions[dimension].multiple;
  }
  void add(const std::string& kind, const Shape& shape,
           std::function<void(Gemm&, Case&, Random)> fill) {
    probes_.push_back(
        {kind, shape, [op = &operation_, shape, fill = std::move(fill)](Case& made, Random random) {
           Gemm gemm = op->blank(made, shape);
           fill(gemm, made, random);
           op->store(gemm, shape, made);
         }});
  }
  void add_repeating(const std::string& kind, const Shape& shape, Data data, const GemmFill& fill) {
    probes_.push_back(
        {kind, shape, [op = &operation_, shape, data, fill](Case& made, Random random) {
           fill_from_core(*op, shape, data, fill, random, made);
         }});
  }

  const GemmOperation& operation_;
  const Plan& plan_;
  Supports supports_;
  std::vector<Probe> probes_;
};

}  // namespace

std::vector<Probe> GemmOperation::probes(const Plan& plan) const {
  Planner planner(*this, plan);
  const bool chosen = !plan.shapes.empty();
  const int rounds = plan.level == Level::thorough ? 10 : 1;
  for (int round = 0; round < rounds; ++round) {
    const Level shapes = round == 0 ? plan.level : Level::standard;  // later rounds vary the data
    for (const Shape& shape : chosen ? plan.shapes : complete_shapes(shapes)) {
      // A batch triples the work, so `quick` leaves most probes to the smaller shapes.
      const bool spared = !chosen && plan.level == Level::quick && planner.is_batched() &&
                          shape[0] * shape[1] * shape[2] > 1 << 21;
      planner.add_exact(
          shape, spared ? std::set<std::string>{"positions", "integers"} : std::set<std::string>{});
      planner.add_realistic(shape);
    }
    if (chosen) continue;
    for (const Shape& shape : edge_shapes()) {
      planner.add_exact(shape, {"positions"});
      if (shape[2] > 4096)
        planner.add_exact(shape, {"integers", "sum-precision", "scale-sums-a", "scale-sums-b"});
    }
    // 16-bit codes need more outputs than the shapes above have.
    if (size_of(dtype_key(plan.blank, "a_dtype")) == 2) {
      planner.add_exact({257, 257, 257}, {"codes-a", "codes-b"});
    }
    if (plan.level == Level::quick) continue;
    for (const Shape& shape : model_shapes(shapes, traits_.model_shapes)) {
      planner.add_exact(shape, {"positions"});
      planner.add_realistic(shape);
    }
  }
  if (plan.checkpoint) planner.add_checkpoint();
  return planner.finish();
}

}  // namespace fp8check
