// Which probes a GEMM gets, at which shapes.
#include "ops/gemm/probes.h"

#include "core/contract.h"
#include "core/plan.h"
#include "core/tensors.h"
#include "ops/gemm/probes/parts.h"
#include "units/parametric_unit.h"

namespace fp8check {
namespace {

// Every kind of probe runs at these, since kernels choose their code by alignment and by M.
void add_complete_shapes(const Plan& plan, std::vector<ShapeList>& lists) {
  // clang-format off
  const std::vector<Shape> shapes{
      {35, 264, 672}, {130, 136, 288},  // ragged
      {256, 128, 256}, {64, 128, 384},  // aligned
      {1, 256, 1024}, {8, 128, 4096},   // decode
      {2, 520, 160},                    // wide
      {3, 40, 416}, {16, 32, 512}, {24, 32, 392}, {100, 16, 400}, {520, 8, 384},  // other M
      {12, 40, 96}};                    // one block
  // clang-format on
  // A batch triples the work, so `quick` leaves most probes to the smaller shapes.
  const bool spares = plan.level == Level::quick && flag_key(plan.blank, "batched");
  for (const Shape& shape : shapes) {
    ShapeList& list = lists.emplace_back(ShapeList{{shape}});
    if (spares && elements_in(shape) > 1 << 21) {
      list.kinds = {"positions", "integers", "realistic", "promotion", "unit"};
    }
  }
  lists.push_back({{{1040, 128, 384}, {4, 144, 7168}}, Level::standard});
  lists.push_back({{{3, 1030, 4129}, {260, 520, 2048}}, Level::thorough});
}

// Each edge is ragged alone and with the others.
void add_edge_shapes(std::vector<ShapeList>& lists) {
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
  for (const Shape& shape : shapes) {
    ShapeList& list = lists.emplace_back(ShapeList{{shape}, Level::quick, {"positions"}});
    if (shape[2] > 4096)
      list.kinds.insert({"integers", "sum-precision", "scale-sums-a", "scale-sums-b"});
  }
}

// Linear layers of DeepSeek and Qwen3 models, from decode to prefill.
void add_model_shapes(const std::vector<Shape>& more, std::vector<ShapeList>& lists) {
  const std::set<std::string> kinds{"positions", "realistic", "promotion", "unit"};
  // clang-format off
  lists.push_back({{{1, 576, 7168}, {6, 512, 5120}, {48, 1856, 1280}, {192, 2048, 768},
                    {512, 1024, 1024}}, Level::standard, kinds});
  lists.push_back({more, Level::standard, kinds});
  lists.push_back({{{1, 7168, 2048}, {12, 2112, 7168}, {24, 1536, 7168}, {96, 1856, 5120},
                    {255, 4096, 1536}, {512, 576, 7168}, {1025, 2560, 2048}, {4096, 512, 1024},
                    {64, 1024, 18432}}, Level::thorough, kinds});
  // clang-format on
}

// How many cases a probe may have at a shape, beyond those that it always gets. Making and reading
// an operand's code costs about as much as 16 multiply-adds.
int64_t affordable_cases(const Shape& shape, bool chosen) {
  const auto length = [&](int axis) { return static_cast<double>(shape.end()[axis]); };
  const double cost = (shape.size() > 3 ? length(-4) : 1) * length(-1) *
                      (length(-3) * length(-2) + 16 * (length(-3) + length(-2)));
  return static_cast<int64_t>(std::min((chosen ? 0x1p30 : 0x1p24) / cost, 32.0));
}

// A batched contract gives a batch to a shape that has none.
Shape with_batch(const Plan& plan, Shape shape, int64_t batch) {
  if (flag_key(plan.blank, "batched") && shape.size() == 3) shape.insert(shape.begin(), batch);
  return plan.fit(shape);
}

// No exact probe shows a narrow unit that is emptied every 256, and a few realistic outputs may
// not either. Only a unit that has a model can be replayed to show it.
bool may_hide_late_promotion(const Case& contract, const Shape& shape) {
  constexpr int64_t kFewOutputs = 4096;
  const ProbeSetting setting = probe_setting(contract, shape, false);
  const Unit unit = default_unit(contract);
  return is_fp8(setting.operands) && needs_promotion(unit) && unit.evidence != Evidence::assumed &&
         setting.contract.promoted && setting.contract.partials == Dtype::f32 &&
         setting.groups == 1 && setting.k > 2 * kPromotion && setting.m * setting.n <= kFewOutputs;
}

Probes gemm_probes_at(const GemmOperation& operation, const Plan& plan, const Shape& shape) {
  Probes probes;
  const auto add = [&](const std::string& kind, Data data, const GemmFill& fill) {
    probes.push_back({kind, shape, [&operation, shape, data, fill](Case& made, Random random) {
                        fill_from_core(operation, shape, data, fill, random, made);
                      }});
  };
  const ScaleBlocks blocks = operation.scale_blocks(plan.blank);
  ProbeSetting setting =
      probe_setting(plan.blank, core_shape(shape, blocks, Data::exact), plan.supports.nan);
  const int64_t affordable = affordable_cases(shape, !plan.shapes.empty());
  for (const ExactProbe& probe : exact_probes(setting)) {
    const int64_t cases = std::clamp(affordable, probe.least_cases, probe.cases);
    for (setting.case_index = 0; setting.case_index < cases; ++setting.case_index) {
      add(probe.kind, Data::exact,
          [fill = probe.fill, setting](Gemm& gemm, Random random) { fill(gemm, setting, random); });
    }
  }
  add("realistic", Data::realistic, [blocks](Gemm& gemm, Random random) {
    fill_realistically(gemm, blocks.kind, nullptr, random);
  });
  if (may_hide_late_promotion(plan.blank, shape)) {
    add("promotion", Data::realistic, fill_to_show_promotion);
  }
  const std::optional<Unit> unit = demanded_unit(plan.blank);
  if (unit && unit->evidence != Evidence::assumed && is_fp8(setting.operands)) {
    add("unit", Data::realistic,
        [blocks](Gemm& gemm, Random random) { fill_to_show_the_unit(gemm, blocks.kind, random); });
  }
  return probes;
}

// Large weights are cropped, as they are where the kernel takes only some lengths.
Probes weight_probes(const GemmOperation& operation, const Plan& plan, const Weight& weight,
                     size_t index) {
  constexpr std::array<int64_t, 3> kMostRows{512, 2048, 8192};  // by level
  constexpr std::array<int64_t, 3> kTokens{48, 1, 130};
  const int64_t m = plan.shapes.empty() ? kTokens[index % kTokens.size()]
                                        : plan.shapes[index % plan.shapes.size()].end()[-3];
  const int64_t n = std::min(weight.values.shape()[0], kMostRows[static_cast<size_t>(plan.level)]);
  const int64_t k = weight.values.shape()[1];
  // The matrices of a batch share out the weight's rows.
  const int64_t batch = plan.signature.length_in(with_batch(plan, {1, 1, 1}, 2), "B");
  const Shape shape = with_batch(plan,
                                 {m, std::max<int64_t>(plan.round_down("N", n / batch), 1),
                                  std::max<int64_t>(plan.round_down("K", k), 1)},
                                 batch);
  if (batch * shape.end()[-2] > n || shape.back() > k) return {};
  return {{"checkpoint", shape, [&operation, shape, weight](Case& made, Random random) {
             Gemm gemm = operation.blank(made, shape);
             fill_realistically(gemm, operation.scale_blocks(made).kind, &weight, random);
             fit_to_fp8_output(gemm, operation.storage(made), Data::realistic, random);
             made.notes["source"] = "weights: " + weight.name;
             operation.store(gemm, shape, made);
           }}};
}

}  // namespace

ProbeTable GemmOperation::probes(const Plan& plan) const {
  std::vector<ShapeList> lists;
  add_complete_shapes(plan, lists);
  add_edge_shapes(lists);
  // 16-bit codes need more outputs than the shapes above have.
  if (size_of(storage(plan.blank).a) == 2) {
    lists.push_back({{{257, 257, 257}}, Level::quick, {"codes-a", "codes-b"}});
  }
  add_model_shapes(variant_.model_shapes, lists);
  const auto at = [this, plan](const Shape& shape) {
    return gemm_probes_at(*this, plan, with_batch(plan, shape, 3));
  };
  const auto for_weight = [this, plan](const Weight& weight, size_t index) {
    return weight_probes(*this, plan, weight, index);
  };
  Covering covering{.ordinary = ordinary_gemm_lengths(),
                    .exempt = model_layers(plan),
                    .batched = flag_key(plan.blank, "batched")};
  for (ShapeList& list : covering.exempt) {
    for (Shape& shape : list.shapes) shape = with_batch(plan, shape, 1);
  }
  return {{{at, lists}}, for_weight, covering};
}

std::map<std::string, Range> ordinary_gemm_lengths() {
  return {{"M", {.min = 4}}, {"N", {128, 128}}, {"K", {128, 3 * 128}}};
}

std::vector<ShapeList> model_layers(const Plan& plan) {
  // clang-format off
  const std::vector<Shape> weights{
      {1536, 7168}, {576, 7168}, {2112, 7168}, {24576, 1536}, {32768, 512}, {7168, 16384},
      {36864, 7168}, {7168, 18432}, {4096, 7168}, {7168, 2048},                 // DeepSeek-V3
      {9216, 4096}, {4096, 8192}, {3072, 4096}, {4096, 1536},                   // Qwen3-235B-A22B
      {5120, 2048}, {2048, 4096}, {2560, 2048}, {2048, 2048}, {1536, 2048},
      {2048, 768},                                                              // Qwen3-30B-A3B
      {4096, 1024}, {1024, 2048}, {6144, 1024}, {1024, 3072},                   // Qwen3-0.6B
      {1280, 5120}, {512, 5120}, {32768, 1280}, {1024, 4096}, {5120, 8192}, {1856, 5120},
      {4608, 5120}, {5120, 2304}};                                              // DeepSeek-V4.1
  // clang-format on
  Random random(std::stoull(plan.blank.notes.at("seed")));
  ShapeList list;
  for (const Shape& weight : weights) {
    const int64_t most_tokens =
        std::clamp<int64_t>((int64_t{1} << 31) / elements_in(weight), 4, 512);
    list.shapes.push_back({4 + random.below(most_tokens - 3), weight[0], weight[1]});
  }
  // 323 tiles of 256x256, where an MI300X has 304 compute units, and 82,688 of 16x16. It is also
  // the one shape that is long in all three dimensions.
  list.shapes.push_back({17 * 256, 19 * 256, 33 * 128});
  // In these, the offsets in A, in B and in the output pass 2^31.
  const ShapeList huge{{{66048, 128, 32768}, {4, 66048, 32768}, {66048, 32768, 128}},
                       Level::thorough};
  return {list, huge};
}

ProbeSetting probe_setting(const Case& contract, const Shape& shape, bool nan) {
  const ScaleBlocks blocks = gemm_operation_of(contract).scale_blocks(contract);
  const int64_t m = shape.end()[-3];
  const int64_t n = shape.end()[-2];
  const int64_t k = shape.back();
  return {.contract = gemm_contract(contract),
          .operands = dtype_key(contract, "a_dtype"),
          .scales = blocks.kind,
          .m = m,
          .n = n,
          .k = k,
          .a_scale_rows = ceil_div(m, blocks.a_rows),
          .b_scale_rows = ceil_div(n, blocks.b_rows),
          .groups = ceil_div(k, blocks.k),
          .blocks = ceil_div(k, std::min(blocks.k, kPromotion)),
          .nan = nan,
          .bf16_subnormals = contract.arch != "cpu",  // where bf16 instructions flush them
          .f32_subnormals = keeps_f32_subnormals(contract),
          .result_scale = flag_key(contract, "result_scale")};
}

std::vector<ExactProbe> exact_probes(const ProbeSetting& setting) {
  gemm_probes::ProbeList list;
  add_operand_probes(setting, list);
  add_scale_probes(setting, list);
  add_rounding_probes(setting, list);
  add_fp8_output_probes(setting, list);
  return list.probes;
}

}  // namespace fp8check
