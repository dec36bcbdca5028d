// What a pass by `bound` says of itself is checked by making the error that it names.
#include <gmock/gmock.h>

#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::margin_test {
namespace {

Verdict with_gain(Case right, double gain) {
  const std::string name = right.tensors.contains("out_scale") ? "out_scale" : "out";
  Tensor& out = right.tensors.at(name) = clone(right.tensors.at(name));
  for (int64_t i = 0; i < out.size(); ++i) out.set_value(i, out.value(i) * (1 + gain));
  return verify(right);
}

Case realistic(const std::string& kernel, const std::string& arch, const std::string& shape) {
  return reference(case_of_kind(request_for(kernel, arch, {shape}), "realistic"));
}

TEST(Margin, ALargerGainThanTheStatedOneFails) {
  for (const Case& right :
       {realistic("blockscale", "gfx950", "32x256x1024"),
        realistic("blockscale", "cpu", "4x16x256"),
        realistic("attention", "sm_90", "1x1x4096x8x2x128"), realistic("rmsnorm", "sm_90", "4x512"),
        realistic("silu-mul", "sm_90", "4x512"), realistic("moe", "gfx950", "4x256x128x4x2")}) {
    const Verdict verdict = verify(right);
    ASSERT_EQ(verdict.method, Method::bound) << right.name;
    ASSERT_TRUE(verdict.passing_gain.has_value()) << right.name;
    // The outputs are rounded again, which may take back half an ULP.
    EXPECT_EQ(with_gain(right, verdict.passing_gain.value_or(0) * 1.1 + 0x1p-8).status,
              Status::fail)
        << right.name;
  }
}

TEST(Margin, ALooseBoundSaysSoAndFillsUpWithTheError) {
  const FlashKernel not_replayed{{.tile = 17, .splits = 5, .uneven = 1}};
  for (const Case& right : {run(not_replayed, realistic("attention", "sm_90", "1x1x4096x8x2x128")),
                            realistic("moe", "gfx950", "4x256x128x4x2")}) {
    const Verdict exact = verify(right);
    const Verdict high = with_gain(right, exact.passing_gain.value_or(1) / 3);
    EXPECT_EQ(high.status, Status::pass) << right.name;
    EXPECT_GT(high.limit_used, exact.limit_used) << right.name;
    EXPECT_LT(high.limit_used, 1);
    EXPECT_THAT(text_of(high), ::testing::AllOf(::testing::HasSubstr("% too large"),
                                                ::testing::Not(::testing::HasSubstr("ULP"))));
  }
}

}  // namespace
}  // namespace fp8check::testing::margin_test
