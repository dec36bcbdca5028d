// Attention with no p_scale: every safe p_scale passes, and none hides a fault.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "faults/model.h"
#include "judge/one_recipe.h"
#include "numerics/format_traits.h"
#include "ops/attention/faults.h"
#include "support/paths.h"
#include "support/property.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::any_p_scale_test {
namespace {

using ::testing::HasSubstr;

constexpr double kPerTile = 0;

// A kernel with a p_scale of its own, whatever the contract says.
Report run_with_p_scale(const Request& request, double p_scale, const FlashSchedule& schedule = {},
                        FlashKernel kernel = {}) {
  kernel.schedule = schedule;
  Report report;
  for (const Case& inputs : cases_of(request)) {
    Case filled = with_blank_outputs(inputs);
    Attention attention = attention_in(filled);
    attention.contract.p_scale_per_tile = p_scale == kPerTile;
    attention.contract.p_scale =
        p_scale == kPerTile ? largest(attention.contract.weights) : p_scale;
    kernel.run(attention, filled.tensors.at("out"));
    report.cases.push_back(verify(filled, Depth::verdict));
  }
  return report;
}

Status status_of_run(Report report) {
  hold_to_one_recipe(report.cases);
  return report.status();
}

void expect_passes(Report report, double p_scale) {
  hold_to_one_recipe(report.cases);
  EXPECT_EQ(report.status(), Status::pass) << "p_scale " << p_scale << '\n' << report.to_text();
}

Request small(const std::string& kernel = "attention", const std::string& arch = "sm_90") {
  return request_for(kernel, arch, {"B=1,Sq=3,Sk=141,Hq=2,Hkv=1,D=40"}, {{"causal", "true"}});
}

// 200 and 136 lie on ties of e4m3, and 447.89 is 2^8.807.
TEST(AnyPScale, EverySafePScalePasses) {
  for (const double p_scale : {128., 136., 200., 240., 255., 256., 300., 447.89, 448., kPerTile}) {
    expect_passes(run_with_p_scale(small(), p_scale), p_scale);
    expect_passes(
        run_with_p_scale(small("paged-attention"), p_scale,
                         {.tile = 16, .fused = true, .narrow = true, .totals_casts = true}),
        p_scale);
  }
  for (const double p_scale : {128., 200., 224., 240., kPerTile}) {
    expect_passes(run_with_p_scale(small("attention", "gfx942"), p_scale), p_scale);
  }
}

// The self-test judges only a few cases of each right kernel, and these are whole runs.
TEST(SlowAnyPScale, RandomRightKernelsPassWholeRuns) {
  for_all(300, []() -> std::string {
    const Operation& operation = find_operation(draw_flag() ? "attention" : "paged-attention");
    Random random(draw_seed());
    while (true) {
      const CpuKernel kernel =
          operation.faults().right_kernel(operation, random.fork(random.bits()));
      Report report;
      for (const Case& inputs : cases_of(kernel.request)) {
        if (inputs.keys.at("p_scale") != "any") break;
        Case filled = with_blank_outputs(inputs);
        kernel.run(filled);
        report.cases.push_back(verify(filled, Depth::verdict));
      }
      if (report.cases.empty()) continue;
      hold_to_one_recipe(report.cases);
      return report.status() == Status::fail ? kernel.description + '\n' + report.to_text() : "";
    }
  });
}

TEST(AnyPScale, AKernelThatLosesFaintWeightsMustDeclareIt) {
  for (const double p_scale : {1, 16, 64, 100, 120}) {
    const Report report = run_with_p_scale(small(), p_scale);
    EXPECT_EQ(report.status(), Status::fail) << p_scale;
    if (p_scale <= 64) {
      EXPECT_THAT(report.to_json(), HasSubstr("passes with p_scale=1")) << p_scale;
    }
    Request declared = small();
    declared.keys["p_scale"] = fmt::to_string(p_scale);
    expect_passes(run_with_p_scale(declared, p_scale), p_scale);
  }
}

// Those that bring a p_scale or 16-bit weights of their own are in the self-test.
Names faults_that_pass(double p_scale, bool each_case_alone) {
  Names passed;
  for (const Fault<FlashKernel>& fault : attention_faults(false)) {
    if (fault.keys.contains("p_scale") || fault.keys.contains("p_dtype")) continue;
    const std::string shape = shape_for(fault);
    const Report report =
        run_with_p_scale(request_for("attention", "sm_90", {shape}, fault.keys), p_scale,
                         schedules_for(fault).front(), fault.applied_to({}));
    if ((each_case_alone ? report.status() : status_of_run(report)) != Status::fail) {
      passed.push_back(fault.description);
    }
  }
  return passed;
}

TEST(SlowAnyPScale, ARunCatchesEveryFaultUnderAPScaleThatIsAPowerOfTwo) {
  EXPECT_THAT(faults_that_pass(256, false), ::testing::IsEmpty());
  EXPECT_THAT(faults_that_pass(128, false), ::testing::IsEmpty());
}

// docs/attention.md lists these.
TEST(SlowAnyPScale, AnUnknownPScaleHidesOnlyFineFaults) {
  using ::testing::ContainsRegex;
  using ::testing::Each;
  const std::string fine =
      "(rescaling|sum|products|split's output).* in b?f16|0.003 is added|tie at";
  EXPECT_THAT(faults_that_pass(256, true), Each(ContainsRegex(fine)));
  EXPECT_THAT(faults_that_pass(448, false), Each(ContainsRegex(fine)));
  EXPECT_THAT(faults_that_pass(200, false),
              Each(ContainsRegex(fine + "|v_scale is held in bf16|accumulate=fast")));
}

// Alone, its error could be that of a p_scale which e4m3 rounds.
TEST(AnyPScale, ARunIsHeldToThePScaleThatItsWeightsShow) {
  const FlashKernel epsilon{.hooks = {.what = FlashHooks::What::pads_total, .amount = 3e-3}};
  EXPECT_EQ(status_of_run(run_with_p_scale(small(), 256, {}, epsilon)), Status::fail);
}

// A p_scale that e4m3 rounds may hide a wrong unit, but never fails the right one.
TEST(AnyPScale, TheDemandedUnitIsChecked) {
  for (const double p_scale : {128., 136., 200., 256., 448., kPerTile}) {
    for (const std::string unit : {"wgmma", "mma.sync"}) {
      const Request request =
          request_for("attention", "sm_90", {"1x1x40x1x1x64"}, {{"unit", unit}});
      for (const bool narrow : {false, true}) {
        if (narrow != (unit == "wgmma") && round_to(Dtype::e4m3fn, p_scale) != p_scale) continue;
        EXPECT_EQ(status_of_run(run_with_p_scale(request, p_scale, {.narrow = narrow})),
                  narrow == (unit == "wgmma") ? Status::pass : Status::fail)
            << p_scale << ' ' << unit << ' ' << narrow;
      }
    }
  }
}

// One key in 32 is 3% of an element, which is less than the cast of a p_scale can move it.
TEST(AnyPScale, OneCaseAloneShowsADroppedKey) {
  const Case census =
      case_of_kind(request_for("attention", "sm_90", {"1x1x1280x1x1x40"}), "census");
  EXPECT_TRUE(fails(run({.hooks = {.what = FlashHooks::What::drops_key, .amount = 700}}, census)));
}

TEST(AnyPScale, AKernelIsHandedANumberAndTheCaseStaysOpen) {
  const auto handed = [](const std::string& arch, const Keys& keys) {
    std::string value;
    Tampered spy(arch, [&](const fp8check_call& call, const Tampered::Kernel& kernel) {
      for (size_t i = 0; i < call.key_count; ++i) {
        if (std::string_view(call.keys[i].key) == "p_scale") value = call.keys[i].value;
      }
      return kernel(call);
    });
    Case made = case_of_kind(request_for("attention", arch, {"1x1x40x1x1x32"}, keys), "faint");
    EXPECT_EQ(spy.subject().run(made).status, Status::pass);
    EXPECT_EQ(reference(made).keys.at("p_scale"), value);
    return made.keys.at("p_scale") + " " + value;
  };
  EXPECT_EQ(handed("sm_90", {}), "any 256");
  EXPECT_EQ(handed("gfx942", {}), "any 128");
  EXPECT_EQ(handed("sm_90", {{"p_scale", "1"}}), "1 1");
  EXPECT_EQ(handed("sm_90", {{"p_dtype", "bf16"}}), "1 1");
  EXPECT_EQ(handed("sm_90", {{"dequantize", "f16"}}), "1 1");
}

TEST(AnyPScale, RealOutputsKeepTheirVerdicts) {
  for (const char* name : {"attention-triton-s200-d128", "attention-triton-s257-d64"}) {
    EXPECT_EQ(verify(capture(name, {{"p_scale", "any"}})).status, Status::pass) << name;
  }
  Case unscaled = load_case(source_dir() / "golden/findings" /
                            "attention-aiter-unlifted-1x1x256x1x1x64.safetensors");
  unscaled.keys.erase("p_scale");
  EXPECT_EQ(verify(unscaled).status, Status::fail);
  EXPECT_THAT(text_of(verify(unscaled)), HasSubstr("p_scale=1"));
}

}  // namespace
}  // namespace fp8check::testing::any_p_scale_test
