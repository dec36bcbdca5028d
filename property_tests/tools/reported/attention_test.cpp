// Public reports of faults in attention and its caches.
#include <gmock/gmock.h>

#include <cmath>

#include "faults/diagnosis.h"
#include "numerics/format_traits.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::attention_test {
namespace {

using enum FlashHooks::What;
using Kernel = std::function<Case(const Case&)>;

const Keys kScaledBy256{{"p_scale", "256"}};

Kernel flash(const FlashKernel& kernel) {
  return [=](const Case& inputs) { return run(kernel, inputs); };
}

Kernel misreading(const std::function<void(Case&)>& change) {
  return [=](const Case& inputs) { return misread(inputs, change); };
}

void set_to_one(Case& inputs, const Names& tensors) {
  for (const std::string& name : tensors) {
    Tensor& scales = inputs.tensors.at(name);
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, 1);
  }
}

// Expects that `mended` passes the cases of a probe, and that `faulty` fails them with `kind`.
void expect_caught(const Request& request, const std::string& probe, const std::string& kind,
                   const Kernel& faulty, const Kernel& mended = flash({})) {
  Report right;
  Report wrong;
  for (const Case& inputs : cases_of(request, probe)) {
    right.cases.push_back(verify(mended(inputs)));
    wrong.cases.push_back(verify(faulty(inputs)));
  }
  EXPECT_EQ(right.status(), Status::pass) << right.to_text();
  ASSERT_EQ(wrong.status(), Status::fail);
  ASSERT_FALSE(likeliest_faults(wrong).empty()) << wrong.to_text();
  EXPECT_EQ(likeliest_faults(wrong).front(), kind) << wrong.to_text();
}

// sgl-project/sglang#28455
TEST(Reported, Row05_NegativeUnderflowIsStoredAsNan) {
  const auto keeps_the_sign = [](const Case& inputs) {
    Case filled = reference(inputs);
    const auto slot = static_cast<int64_t>(inputs.tensors.at("slots").value(0));
    Tensor& out = filled.tensors.at("out_k_cache");
    for (int64_t d = 0; d < 64; ++d) {
      if (std::signbit(inputs.tensors.at("k").value(d)) && out.code(slot * 64 + d) == 0) {
        out.set_code(slot * 64 + d, 0x80);
      }
    }
    return filled;
  };
  expect_caught(request_for("paged-store", "gfx942", {"1x1x1x64x16"}), "specials",
                "fnuz-negative-zero", keeps_the_sign, misreading([](Case&) {}));
}

// vllm-project/vllm#45720
TEST(Reported, Row06_FnuzCacheIsViewedAsE4m3fn) {
  expect_caught(request_for("paged-attention", "gfx942", {"1x1x64x2x1x64x16"},
                            {{"q_dtype", "bf16"}, {"p_dtype", "bf16"}}),
                "offset", "fn-fnuz-swap", misreading([](Case& x) {
                  for (const std::string name : {"k", "v"}) {
                    Tensor& cache = x.tensors.at(name + "_cache");
                    cache = cache.view(Dtype::e4m3fn, cache.shape());
                    x.keys[name + "_dtype"] = "e4m3fn";
                  }
                }));
}

// Dao-AILab/flash-attention#2250
TEST(Reported, Row38_TheWholeSumStaysInTheNarrowUnit) {
  expect_caught(request_for("attention", "sm_90", {"1x1x8192x1x1x16"}, kScaledBy256),
                "run-precision", "no-promotion",
                flash({{.tile = 128, .narrow = true}, {never_promotes}}),
                flash({{.tile = 128, .narrow = true}}));
}

// ROCm/aiter#5535
TEST(Reported, Row39_SmallWeightsRoundToZeroButStillCount) {
  expect_caught(request_for("attention", "sm_90", {"1x1x2048x1x1x16"}, kScaledBy256), "faint",
                "p-underflow", misreading([](Case& x) { x.keys["p_scale"] = "1"; }));
}

// ROCm/aiter#5642
TEST(Reported, Row40_WeightsAreNormalizedBeforeTheCast) {
  expect_caught(request_for("attention", "gfx950", {"1x1x256x1x1x64"}, {{"p_scale", "1"}}),
                "subsets", "p-underflow", flash({{.tile = 0, .normalizes = true}}),
                flash({{.tile = 0}}));
}

// Dao-AILab/flash-attention#2717
TEST(Reported, Row41_AStaleMaximumClipsTheTopWeights) {
  expect_caught(request_for("attention", "sm_100", {"1x2x512x2x1x64"}, kScaledBy256), "late-peak",
                "p-saturate", flash({{.tile = 128, .descending = true, .lazy = 4}}),
                flash({{.tile = 128, .descending = true, .lazy = 0.8F}}));
}

// flashinfer-ai/flashinfer#4979
TEST(Reported, Row42_KAndVScalesAreNotApplied) {
  expect_caught(request_for("attention", "sm_90", {"2x5x40x2x1x32"},
                            {{"k_lens", "true"}, {"scales", "tensor"}}),
                "offset", "scale-ignored", misreading([](Case& x) {
                  set_to_one(x, {"k_scale", "v_scale"});
                }));
}

// vllm-project/vllm#51363
TEST(Reported, Row43_TheDescalesAreNotForwarded) {
  expect_caught(request_for("attention", "sm_100", {"2x1x40x4x2x32"}, {{"scales", "kv-head"}}),
                "offset", "scale-ignored", misreading([](Case& x) {
                  set_to_one(x, {"q_scale", "k_scale", "v_scale"});
                }));
}

// vllm-project/vllm#57094
TEST(Reported, Row44_AnEmptyPadSequenceGivesNan) {
  expect_caught(request_for("paged-attention", "sm_90", {"4x1x40x2x1x32x16"}), "lengths",
                "empty-sequence-nan", flash({.hooks = {divides_by_zero}}));
}

// pytorch/FBGEMM#4780
TEST(Reported, Row45_UnusedSlotsAreMultipliedByZero) {
  expect_caught(request_for("paged-attention", "sm_90", {"1x1x33x2x1x32x16"}), "census",
                "padding-consumed", flash({{.tile = 16}, {multiplies_padding}}),
                flash({{.tile = 16}}));
}

}  // namespace
}  // namespace fp8check::testing::attention_test
