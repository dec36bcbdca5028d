// Where a GEMM's mutants are tested, and the right kernels that they start from.
#include <fmt/format.h>

#include "core/random_data.h"
#include "fast/gemm.h"
#include "ops/gemm/faults.h"

namespace fp8check {
namespace {

// An arch's own units, or where they are unknown, anything that is legal.
Unit random_unit(const Case& contract, Random& random) {
  if (const auto demanded = demanded_unit(contract)) return *demanded;
  std::vector<Unit> units = units_of(contract);
  const bool unknown = units.empty() || units.front().evidence == Evidence::assumed;
  if (unknown && is_fp8(dtype_key(contract, "a_dtype"))) {
    units = {narrow_stand_in(),
             find_arch("sm_89").fp8_unit(),
             find_arch("gfx942").fp8_unit(),
             {"18-bit", OneWindow{32, 18, 18, -133}, Evidence::assumed}};
  }
  if (!is_integer(dtype_key(contract, "a_dtype"))) units.push_back(exact_stand_in());
  return one_of(random, units);
}

// The schedules of real kernels, which can also scale last, or in the unit.
Schedule random_schedule(const Gemm& gemm, ScaleKind scales, const Unit& unit, Random random) {
  using S = Schedule;
  for (;;) {
    S schedule{unit, one_of<int64_t>(random, {0, 32, 64, 128, 128, 256})};
    if (gemm.a.groups == 1) schedule.scaling = static_cast<S::Scaling>(random.below(3));
    if (scales == ScaleKind::e8m0 && gemm.a.groups > 1 && !is_narrow(unit) &&
        random.below(2) == 0) {
      schedule.scaling = S::Scaling::in_unit;
    }
    schedule.order = static_cast<S::Order>(random.below(3));
    schedule.fused = random.below(2) == 0;
    schedule.slice = random.below(2) * round_up(ceil_div(gemm.k(), random.between(2, 9)), kCut);
    schedule.reduction = static_cast<S::Reduction>(random.below(3));
    schedule.partials = schedule.slice > 0 ? gemm.contract.partials : Dtype::f32;
    schedule.bias = static_cast<S::Bias>(random.below(2));
    if (fault_of(gemm, schedule).empty()) return schedule;
  }
}

// Dequantizes both operands to f32, and adds their products one by one.
void multiply_in_f32(const Gemm& gemm, const Gemm& /*first*/, Tensor out) {
  const auto dequantized = [&](const Operand& operand) {
    std::vector<float> values(operand.codes.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<float>(code_value(operand, i)) *
                  operand.scale(i / gemm.k(), gemm.group_at(i % gemm.k()));
    }
    return values;
  };
  const std::vector<float> a = dequantized(gemm.a);
  const std::vector<float> b = dequantized(gemm.b);
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t column = i % gemm.n();
    const float* x = &a[i / gemm.n() * gemm.k()];
    const float* y = &b[column * gemm.k()];
    float sum = 0;
    for (int64_t k = 0; k < gemm.k(); ++k) sum += x[k] * y[k];
    out.set_code(i, output_code(gemm, column, sum + static_cast<float>(bias_in_sum(gemm, column))));
  }
}

std::vector<MutantConfig> gemm_configs(const std::string& operation) {
  const Keys bias{{"bias", "true"}};
  const Keys::value_type truncating{"out_rounding", "toward-zero"};
  const Keys::value_type e4m3_output{"out_dtype", "e4m3fn"};
  const Names transposed{"transposed"};
  if (operation == "a16w16") {
    return {gemm_config("gfx950", {{2, 12, 32, 648}}, bias),
            gemm_config("sm_90", {{5, 24, 64}, {1, 40, 200}}, {{"a_dtype", "f16"}}),
            gemm_config("gfx942", {{12, 32, 648}}, {truncating}),
            gemm_config("sm_90", {{12, 40, 200}}, {e4m3_output, {"result_scale", "false"}}),
            gemm_config("sm_90", {{2, 6, 40, 40}}, {}, transposed)};
  }
  const MutantConfig fallback{"sm_90", {{"unit", "wgmma"}}, {{18, 40, 512}}, {"silent-fallback"}};
  if (operation == "a8w8") {
    const Exclusion by_replay{
        Exclusion::Why::not_caught_if_triggered,
        {"no-promotion.every-256"},
        "it stays within the bound, and is known only by a schedule that reproduces every element"};
    const Exclusion one_scale{Exclusion::Why::not_caught,
                              {"scale-precision.bf16.b"},
                              "with one scale for all of 'b', only one case can show it, and with "
                              "some seeds it does not"};
    const Exclusion last_bit{
        Exclusion::Why::not_caught,
        {"scale-precision.cut-23"},
        "with one scale along K, truncating the output hides a scale's last bit"};
    const Keys tensors{{"a_scale_per", "tensor"}, {"b_scale_per", "tensor"}};
    return {gemm_config("gfx950", {{2, 12, 32, 200}}, bias),
            gemm_config("sm_90", {{5, 24, 64}, {1, 24, 168}}, tensors, {}, {one_scale}),
            gemm_config("gfx942", {{12, 24, 200}}, {{"a_dtype", "int8"}}),
            gemm_config("sm_90", {{18, 40, 1024}}, {}, {"no-promotion"}, {by_replay}),
            fallback,
            gemm_config("gfx950", {{12, 32, 200}},
                        {truncating, {"out_dtype", "f16"}, {"bias", "true"}}, {}, {last_bit}),
            gemm_config("sm_90", {{18, 40, 200}}, {e4m3_output, {"bias", "true"}}),
            gemm_config(
                "gfx942", {{12, 40, 96}},
                {{"out_dtype", "e4m3fnuz"}, {"result_scaling", "divide"}, {"saturate", "false"}},
                {"result", "out", "output-clamped"}),
            {"sm_90",
             {e4m3_output, {"a_scale_per", "tensor"}, {"b_scale_per", "tensor"}},
             {{12, 40, 200}}},
            gemm_config("sm_90", {{40, 40, 40}}, {}, transposed)};
  }
  if (operation == "mxfp8") {
    const Keys shuffled{{"block", "1x32"}, {"a_scale_layout", "aiter-shuffle"}};
    return {gemm_config("gfx950", {{18, 40, 160}}, {{"block", "1x32"}}),
            gemm_config("sm_100", {{5, 40, 64}, {1, 40, 96}}),
            gemm_config("gfx950", {{4, 16, 576}}, shuffled, {"padding-consumed"}),
            fallback,
            gemm_config("sm_100", {{40, 24, 96}}, {{"a_block_rows", "6"}}, {"scale-layout"}),
            gemm_config("sm_100", {{18, 40, 160}}, {e4m3_output}),
            gemm_config("sm_100", {{6, 64, 64}}, {}, transposed)};
  }
  const Exclusion last_bit{
      Exclusion::Why::not_caught,
      {"scale-precision.cut-23"},
      "16-bit split-K partials show a scale only by itself, and truncation hides its last bit"};
  const Keys preshuffled{{"out_dtype", "f16"}, {"b_layout", "preshuffle-16x16"}};
  return {
      gemm_config("gfx950", {{18, 136, 552}}),
      gemm_config("sm_90", {{9, 40, 96}, {1, 144, 416}}),
      gemm_config("gfx942", {{17, 144, 544}}, preshuffled),
      gemm_config("sm_90", {{1, 40, 104}}),
      gemm_config("sm_90", {{6, 40, 160}}, {{"f32_subnormals", "kept"}}, {"flush-subnormal"}),
      gemm_config("sm_90", {{18, 160, 296}}, bias, {"bias-misplaced"}),
      fallback,
      gemm_config("gfx950", {{12, 136, 424}}, {truncating}),
      gemm_config("gfx950", {{12, 40, 424}}, {truncating, {"partials", "bf16"}}, {}, {last_bit}),
      gemm_config("gfx950", {{12, 40, 424}}, {{"partials", "bf16"}},
                  {"ties-away", "truncation", "scale-precision"}),
      gemm_config("sm_90", {{40, 24, 296}}, {{"a_block_rows", "8"}, {"block", "1x128"}}),
      gemm_config("gfx950", {{18, 136, 424}}, {e4m3_output}),
      gemm_config("sm_90", {{9, 40, 96}, {1, 144, 416}}, {{"out_dtype", "e5m2"}}),
      gemm_config("sm_90", {{6, 136, 136}}, {}, {"transposed", "as-transposed.b"})};
}

// The judge itself names a unit that is not the demanded one, so no diagnosis tries that fault.
Faults<GemmKernel> tested_gemm_faults(const FaultSite& site) {
  Faults<GemmKernel> faults = gemm_faults(site.contract, site.shape);
  if (!demanded_unit(site.contract)) return faults;
  faults.emplace_back(FaultKind::silent_fallback, "f16", "the operands are widened to f16",
                      [](GemmKernel& kernel) { kernel = {find_arch("sm_90").fp8_units().back()}; });
  return faults;
}

GemmKernel base_gemm(const FaultSite& site, Needs /*needs*/, Random random) {
  return random_gemm_kernel(site.contract, random);
}

CpuKernel right_gemm(const Operation& operation, Random random) {
  Request request = draw_request(operation, random);
  const Case contract = contract_of(request);
  const GemmOperation& gemm = gemm_operation_of(contract);
  const GemmStorage stored = gemm.storage(contract);
  const bool tiled = stored.b_layout != Layout::row_major;
  request.shapes = {shape_text(draw_gemm_shape(stored.batched, tiled ? 16 : 1,
                                               tiled ? 32 : gemm.variant().k_multiple, random))};
  CpuKernel kernel = random_right_gemm(contract, random.fork(1));
  kernel.request = request;
  return kernel;
}

}  // namespace

GemmKernel random_gemm_kernel(const Case& contract, Random random) {
  const GemmContract freedoms = gemm_contract(contract);
  GemmKernel kernel{random_unit(contract, random)};
  const bool long_runs = !freedoms.promoted || !is_narrow(kernel.unit);
  kernel.run_length = one_of<int64_t>(random, {32, 64, 128, 128, long_runs ? kWhole : 128});
  kernel.partials = freedoms.partials;
  kernel.splits = random.between(1, freedoms.splits > 0 ? static_cast<int>(freedoms.splits) : 5);
  // Both of these make more slices.
  kernel.uneven = freedoms.splits == 0 && random.below(2) == 0;
  kernel.order = static_cast<GemmKernel::Order>(random.below(freedoms.splits == 0 ? 3 : 2));
  kernel.f64 = random.below(4) == 0;
  kernel.bias_first = random.below(2) == 0;
  kernel.scaling = static_cast<Schedule::Order>(random.below(3));
  kernel.fused = random.below(2) == 0;
  kernel.rounds_alike = random.below(2) == 0;
  // The limits take narrow partials to hold sums without the result scale.
  kernel.result =
      static_cast<GemmKernel::Result>(random.below(freedoms.partials == Dtype::f32 ? 3 : 2));
  return kernel;
}

CpuKernel random_right_gemm(const Case& contract, Random random) {
  const GemmKernel kernel = random_gemm_kernel(contract, random.fork(0));
  const int64_t sort = random.below(8);
  if (sort == 0 && !demanded_unit(contract) && !is_integer(dtype_key(contract, "a_dtype"))) {
    return {"a plain f32 loop", {}, [](Case& filled) { for_each_matrix(filled, multiply_in_f32); }};
  }
  if (sort < 5) {
    const std::string description =
        fmt::format("{}, {} promotions every {}, in {} split-K slices", kernel.unit.name,
                    kernel.uneven ? "uneven" : "even", kernel.run_length, kernel.splits);
    return {description, {}, runner_of(kernel)};
  }
  const auto replay = [unit = kernel.unit, random](Case& filled) {
    const ScaleKind scales = gemm_operation_of(filled).scale_blocks(filled).kind;
    for_each_matrix(filled, [&](const Gemm& gemm, const Gemm&, Tensor out) {
      const std::vector<float> sums = fast::replay(
          gemm, random_schedule(gemm, scales, unit, random), {0, 0, gemm.m(), gemm.n()});
      for (int64_t i = 0; i < out.size(); ++i)
        out.set_code(i, output_code(gemm, i % gemm.n(), sums[i]));
    });
  };
  return {kernel.unit.name + ", a random schedule", {}, replay};
}

Shape draw_gemm_shape(bool batched, int64_t n_multiple, int64_t k_multiple, Random& random) {
  const bool is_long = random.below(8) == 0;
  const int m = random.below(4) == 0 ? 1 : random.between(2, is_long ? 6 : 24);
  const int n = random.between(1, is_long ? 24 : batched ? 48 : 150);
  const int k = is_long ? random.between(1024, 8000) : random.between(1, 700);
  Shape shape{m, round_up(n, n_multiple), round_up(k, k_multiple)};
  if (batched) shape.insert(shape.begin(), 2);
  return shape;
}

MutantConfig gemm_config(const std::string& arch, const std::vector<Shape>& shapes,
                         const Keys& keys, const Names& only,
                         const std::vector<Exclusion>& except) {
  MutantConfig config{arch, keys, shapes, only, except, {Trigger::tile(16, 128, 0, -1)}};
  if (shapes.back().size() > 3) config.triggers.push_back(Trigger::slice("matrix", 0, 1, 1));
  if (shapes.size() == 1) return config;
  const int64_t m = shapes.back().end()[-3];
  config.triggers = {Trigger::range("M", m, m)};
  config.forms = MutantConfig::Forms::triggered;
  return config;
}

const FaultModel& gemm_fault_model() {
  static const FaultModel model = fault_model<GemmKernel>(
      {tested_gemm_faults, gemm_configs, base_gemm, right_gemm, diagnose_gemm});
  return model;
}

}  // namespace fp8check
