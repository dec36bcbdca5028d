// With no recipe, a quantizer's finite input must give finite codes.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "core/contract.h"
#include "tools/subjects.h"

namespace fp8check::testing::finite_input_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

// Zeros, quantized by s = amax / 448 and x / s.
Case nan_from_zeros(const std::string& kernel) {
  const int64_t length = kernel == "silu-mul" ? 256 : 128;
  Case made{"", kernel, "cpu", {}, {{"x", Tensor(Dtype::bf16, {2, length})}}, {}};
  if (!kernel.starts_with("quant")) made.keys["quant"] = "group";
  if (kernel == "rmsnorm") made.tensors["weight"] = tensor_with(Dtype::bf16, {128}, {1});
  made = with_blank_outputs(made);
  made.tensors["out"] = tensor_with(Dtype::e4m3fn, {2, 128}, {NAN});
  return made;
}

TEST(FiniteInput, ZerosMayBecomeNanOnlyUnderADeclaredRecipe) {
  for (const char* kernel :
       {"quant-tensor", "quant-token", "quant-group", "quant-block", "rmsnorm", "silu-mul"}) {
    SCOPED_TRACE(kernel);
    Case judged = nan_from_zeros(kernel);
    const Verdict verdict = verify(judged);
    EXPECT_EQ(verdict.status, Status::fail);
    EXPECT_EQ(verdict.wrong, 256);
    EXPECT_THAT(verdict.diagnosis, Contains("unguarded-amax"));
    EXPECT_THAT(text_of(verdict), HasSubstr("finite input gave NaN or Inf"));
    EXPECT_THAT(text_of(verdict), HasSubstr("recipe=deepseek-v3"));
    judged.keys["recipe"] = "deepseek-v3";
    EXPECT_EQ(verify(judged).status, Status::pass);
  }
}

TEST(FiniteInput, ANanExcusesOnlyItsOwnBlock) {
  Case judged = nan_from_zeros("quant-group");
  judged.tensors.at("x").set_value(0, NAN);
  EXPECT_EQ(verify(judged).wrong, 128);
  judged.tensors.at("x").set_value(128, NAN);
  EXPECT_NE(verify(judged).status, Status::fail);
}

TEST(FiniteInput, AStaticScaleMustSaturate) {
  for (const auto& [dtype, overflow] :
       {std::pair<Dtype, double>{Dtype::e4m3fn, NAN}, {Dtype::e5m2, INFINITY}}) {
    Case judged{"",
                "quant-tensor",
                "cpu",
                {},
                {{"x", tensor_with(Dtype::f32, {1, 4}, {1e6})},
                 {"scale", tensor_with(Dtype::f32, {1}, {1})},
                 {"out", tensor_with(dtype, {1, 4}, {overflow})}},
                {}};
    EXPECT_THAT(verify(judged).diagnosis, Contains("no-saturate"));
    judged.keys["recipe"] = "aiter-triton";
    EXPECT_EQ(verify(judged).status, Status::pass);
  }
}

// 300 * 300 is beyond f16, so the quantizer is given Inf, and Inf / Inf is NaN.
TEST(FiniteInput, AFusedProductThatOverflowsIsNoFiniteInput) {
  const Case judged{"",
                    "silu-mul",
                    "cpu",
                    {{"quant", "token"}},
                    {{"x", tensor_with(Dtype::f16, {1, 8}, {300})},
                     {"out", tensor_with(Dtype::e4m3fn, {1, 4}, {NAN})},
                     {"out_scale", tensor_with(Dtype::f32, {1, 1}, {INFINITY})}},
                    {}};
  EXPECT_EQ(verify(judged).status, Status::pass) << text_of(verify(judged));
}

// By tensor, the recipe that the reference follows has no floor.
TEST(FiniteInput, TheReferenceAndTheBuiltInKernelsNeedNoRecipe) {
  const std::vector<std::pair<std::string, Keys>> contracts{
      {"quant-tensor", {}},
      {"quant-tensor", {{"static", "true"}}},
      {"quant-tensor", {{"x_dtype", "f32"}, {"out_dtype", "e5m2"}}},
      {"quant-token", {{"scale_ub", "3"}}},
      {"quant-group", {{"out_scale_dtype", "e8m0"}}},
      {"quant-mx", {{"x_dtype", "f32"}}},
      {"rmsnorm", {{"quant", "group"}, {"x_dtype", "f16"}}},
      {"silu-mul", {{"quant", "token"}}},
      {"silu-mul", {{"quant", "static"}, {"x_dtype", "f16"}}}};
  Subject built_in = Subject::backend("emulated", "cpu");
  for (const auto& [kernel, keys] : contracts) {
    for (const PlannedCase& planned : plan(request_for(kernel, "cpu", {"8x256"}, keys))) {
      Case made = planned.make();
      for (const Verdict& verdict : {verify(reference(made)), built_in.run(made)}) {
        EXPECT_NE(verdict.status, Status::fail) << text_of(verdict);
      }
    }
  }
}

}  // namespace
}  // namespace fp8check::testing::finite_input_test
