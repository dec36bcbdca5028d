// Attention's v_scale_at=after-round.
#include <gmock/gmock.h>

#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::late_v_scale_test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::vector<Case> cases_under(Keys keys, const std::string& shape = "2x2x141x4x2x40") {
  keys.insert({{"p_dtype", "bf16"}, {"v_scale_at", "after-round"}});
  return cases_of(request_for("attention", "sm_90", {shape}, keys));
}

FlashKernel scaling(bool late, const FlashSchedule& schedule = {}) {
  return {schedule, {}, [late](Attention& x) { x.contract.late_v_scale = late; }};
}

TEST(LateVScale, MustBeDeclared) {
  EXPECT_TRUE(first_failure(cases_under({{"v_scale_at", "f32"}}), scaling(true)));
  EXPECT_FALSE(first_failure(cases_under({}), scaling(true)));
  EXPECT_FALSE(first_failure(cases_under({}), scaling(false)));
}

TEST(LateVScale, GoesWithSplitsThatAreRoundedBeforeIt) {
  for (const char* half : {"bf16", "f16"}) {
    const Keys keys{{"partials", half}, {"out_dtype", half}, {"p_dtype", half}};
    EXPECT_FALSE(first_failure(cases_under(keys), scaling(true, {.splits = 3}))) << half;
  }
}

// The mean of 256 and 1.5 is 128.75, or 129 in bf16. Times 1.25 they are 160.94 and 161.25, and
// times 1.75 they are 225.31 and 225.75.
TEST(LateVScale, AllowsJustTheCodesOfOneRoundingAndOfTwo) {
  Case filled = with_blank_outputs(cases_under({{"scales", "tensor"}}, "1x1x2x1x1x1").front());
  filled.tensors.at("q").set_value(0, 0);
  for (int64_t key = 0; key < 2; ++key) {
    filled.tensors.at("k").set_value(key, 1);
    filled.tensors.at("v").set_value(key, key == 0 ? 256 : 1.5);
  }
  for (const auto& [scale, allowed] : {std::pair(1.25, std::set{161}), {1.75, {225, 226}}}) {
    filled.tensors.at("v_scale").set_value(0, scale);
    for (int code = *allowed.begin() - 1; code <= *allowed.rbegin() + 1; ++code) {
      filled.tensors.at("out").set_value(0, code);
      EXPECT_NE(fails(filled), allowed.contains(code)) << scale << ' ' << code;
    }
  }
}

TEST(LateVScale, NeedsWeightsIn16BitsAndAScaleThatIsStillToApply) {
  for (const Keys& keys : {Keys{{"p_dtype", "e4m3"}}, Keys{{"dequantize", "bf16"}}}) {
    EXPECT_THAT([&] { cases_under(keys); }, ThrowsMessage<Error>(HasSubstr("after-round needs")));
  }
}

TEST(LateVScale, HidesOnlyRoundingsToBf16BeforeTheScale) {
  const std::set<std::string> hidden{"double-round.v-scale", "narrow-sum.products-bf16",
                                     "splitk-narrow-partials.output-bf16"};
  for (const Fault<FlashKernel>& fault : attention_faults(false)) {
    if (hidden.contains(fault.id) || fault.keys.contains("p_scale")) continue;
    const FlashKernel kernel = fault.applied_to({schedules_for(fault).front()});
    const auto is_caught = [&](const char* at, const std::string& shape) {
      Keys keys = fault.keys;
      keys["v_scale_at"] = at;
      return first_failure(cases_under(keys, shape), kernel).has_value();
    };
    // This one shows only in outputs that lie near a tie, so it needs more of them.
    const std::string shape =
        fault.id == "narrow-sum.total-f16" ? "2x2x2101x4x2x128" : shape_for(fault);
    EXPECT_TRUE(is_caught("after-round", shape) || !is_caught("f32", shape_for(fault))) << fault.id;
  }
}

}  // namespace
}  // namespace fp8check::testing::late_v_scale_test
