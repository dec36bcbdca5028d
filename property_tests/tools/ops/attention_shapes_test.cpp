// Attention and its store at the odd and long shapes of the covering design, and within `supports`.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "core/supports.h"
#include "core/tensors.h"
#include "io/file.h"
#include "ops/kv_store/operation.h"
#include "run/check_run.h"
#include "support/paths.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::attention_shapes_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::Ge;
using ::testing::Le;

Case survey_at(const std::string& shape, Keys keys = {}) {
  keys.try_emplace("p_scale", "256");
  return case_of_kind(request_for("paged-attention", "sm_90", {shape}, keys), "survey");
}

TEST(Survey, PassesRightKernelsAtAnyShape) {
  for (const char* shape : {"1x1x1x1x1x1x1", "2x3x131072x1x1x3x1", "1x16384x2x1x1x2x256",
                            "256x1x3x128x1x5x7", "2x70x33x6x3x255x16", "1x1x4097x2x1x512x64"}) {
    for (const Keys& keys : {Keys{},
                             {{"causal", "true"}, {"window", "20"}, {"p_scale", "1"}},
                             {{"causal", "top-left"}, {"q_dtype", "e5m2"}, {"q_lens", "true"}},
                             {{"q_dtype", "bf16"}, {"dequantize", "bf16"}, {"k_starts", "true"}}}) {
      const Case inputs = survey_at(shape, keys);
      const Verdict verdict = verify(run({{.descending = true, .splits = 3}}, inputs));
      EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
    }
  }
}

TEST(Survey, SeesGeneralFaultsInOneCase) {
  const Names general{"scale-ignored",
                      "descale-wrong-slot.sequence",
                      "descale-wrong-slot.head",
                      "head-map",
                      "page-lookup",
                      "k-tail-dropped.tile",
                      "k-tail-dropped.page",
                      "k-tail-dropped.columns",
                      "element-misplaced",
                      "padding-consumed.zeros",
                      "cache-layout",
                      "rescale-skipped.sums"};
  for (const char* shape : {"2x1x20001x4x2x80x16", "2x40x701x4x2x80x4"}) {
    const Case inputs = survey_at(shape);
    for (const Fault<FlashKernel>& fault : attention_faults(true)) {
      const auto is = [&](const std::string& name) { return fault.is_named_by(name); };
      if (!fault.keys.empty() || std::ranges::none_of(general, is)) continue;
      EXPECT_TRUE(fails(run(fault.applied_to({}), inputs))) << fault.id << " at " << shape;
    }
  }
}

TEST(Survey, SeesAnyOneLostPageOfALongContext) {
  const Case inputs = survey_at("1x1x131072x1x1x128x64");
  for (const int64_t page : {0, 1, 777, 2046, 2047}) {
    const FlashKernel skips_it{.misread = [page](Attention& x) {
      Sequence& sequence = x.sequences.front();
      sequence.blocks.erase(sequence.blocks.begin() + page);
      sequence.keys -= 64;
    }};
    EXPECT_TRUE(fails(run(skips_it, inputs))) << page;
  }
}

TEST(Survey, JudgesEachOfTheRowsThatRepeat) {
  Case filled = run({}, survey_at("1x500x70x2x1x16x16"));
  Tensor& out = filled.tensors.at("out");
  out.set_value(777 * 16 + 5, 100);
  const Verdict verdict = verify(filled, Depth::verdict);
  EXPECT_EQ(verdict.elements, out.size());
  EXPECT_EQ(verdict.wrong, 1);
}

// With thousands of rows, a bias that they share is far beyond their scatter.
TEST(AttentionStatistics, AllowForErrorsThatManyRowsShare) {
  for (const auto& [shape, kind, p_scale] : {std::tuple("1x4000x2x1x1x16", "realistic", "272"),
                                             {"1x4000x17x1x1x4", "ramp", "256"},
                                             {"1x4000x33x1x1x3", "ramp", "1"}}) {
    Request request = request_for("attention", "sm_90", {shape}, {{"p_scale", p_scale}});
    for (request.seed = 1; request.seed <= 8; ++request.seed) {
      if (const auto failure = first_failure(cases_of(request, kind), FlashKernel{})) {
        ADD_FAILURE() << text_of(verify(*failure));
      }
    }
  }
}

// The shapes of `quick` include the covering design's, so some of them are odd.
TEST(AttentionShapes, OnlyUncommonHeadSizesAndPagesAreOptional) {
  for (const std::string kernel : {"paged-attention", "paged-store"}) {
    Request request = request_for(kernel, "cpu");
    request.level = Level::quick;
    std::set<bool> seen;
    for (const PlannedCase& planned : plan(request)) {
      if (!planned.is_covering) continue;
      const bool common =
          std::set<int64_t>{64, 80, 96, 128, 192, 256}.contains(planned.shape.end()[-2]) &&
          std::set<int64_t>{16, 32, 64, 128, 256}.contains(planned.shape.back());
      EXPECT_EQ(planned.make().optional.empty(), common) << planned.name;
      seen.insert(common);
    }
    EXPECT_EQ(seen.size(), 2) << kernel;
  }
}

Request limited_request() {
  Request request = request_for("paged-attention", "sm_90", {"5x12x1204x2x1x16x16"},
                                {{"q_lens", "true"}, {"k_starts", "true"}, {"p_scale", "256"}});
  request.supports = parse_supports({{"Sk", "300..1210/4"}, {"Sq", "6..100/3"}});
  return request;
}

void expect_within_limits(const Case& made) {
  EXPECT_THAT(integers_in(made.tensors.at("k_lens")), Each(Le(1210))) << made.name;
  for (const Sequence& sequence : attention_in(made).sequences) {
    EXPECT_TRUE(sequence.keys >= 300 && sequence.keys % 4 == 0) << made.name << sequence.keys;
    EXPECT_TRUE(sequence.queries >= 6 && sequence.queries % 3 == 0) << made.name;
  }
}

TEST(AttentionSupports, HoldForEachSequence) {
  for (const Case& made : cases_of(limited_request())) expect_within_limits(made);
}

TEST(AttentionSupports, AllowAnEmptySequenceUnlessTheyHaveBounds) {
  Request request = request_for("paged-attention", "sm_90", {"5x1x256x2x1x16x16"});
  request.supports = parse_supports({{"Sk", "64"}});
  EXPECT_THAT(integers_in(case_of_kind(request, "lengths").tensors.at("k_lens")), Contains(0));
  request.supports = parse_supports({{"Sk", "1..256"}});
  EXPECT_THAT(integers_in(case_of_kind(request, "lengths").tensors.at("k_lens")),
              Each(AllOf(Ge(1), Le(256))));
}

TEST(AttentionSupports, HoldForEveryCallOfTheShrinker) {
  Request request = limited_request();
  request.supports.dimensions["Hq"] = {.min = 4};
  request.shapes = {"3x12x1204x4x2x16x16"};
  Tampered kernel("sm_90", [](const fp8check_call& call, const Tampered::Kernel& /*run*/) {
    const auto lengths = [&](const char* name) { return integers_in(tensor_in(call, name)); };
    for (size_t i = 0; i < lengths("k_lens").size(); ++i)
      EXPECT_GE(lengths("k_lens")[i] - lengths("k_starts")[i], 300);
    EXPECT_THAT(lengths("q_lens"), Each(Ge(6)));
    Tensor out = tensor_in(call, "out");
    EXPECT_GE(out.shape()[2], 4);
    for (int64_t i = 0; i < out.size(); ++i) out.set_value(i, 96);
    return FP8CHECK_OK;
  });
  const TempDir folder;
  Case failed = case_of_kind(request, "lengths");
  Verdict verdict = kernel.subject().run(failed, request.supports);
  shrink_and_save(kernel.subject(), failed, request.supports, folder / "small", verdict);
  const Case small = load_case(verdict.shrunk);
  expect_within_limits(small);
  EXPECT_LT(small.tensors.at("q").size(), failed.tensors.at("q").size());
}

TEST(PagedStore, ItsFastPathHasTheCodesOfItsModel) {
  for (const Keys& keys : {Keys{},
                           {{"recipe", "fms"}, {"x_dtype", "f16"}, {"cache_layout", "classic"}},
                           {{"recipe", "vllm-triton"}, {"x_dtype", "f32"}, {"cache_layout", "hnd"}},
                           {{"cache_dtype", "e4m3fnuz"}},
                           {{"cache_dtype", "e5m2"}, {"recipe", "fms"}}}) {
    for (const Case& inputs : cases_of(request_for("paged-store", "cpu", {"3x7x2x48x4"}, keys))) {
      const Case expected = reference(inputs);
      for (const auto& [name, store] : read_stores(expected)) {
        Tensor fast = clone(inputs.tensors.at(name + "_cache"));
        store.write_expected(fast);
        EXPECT_TRUE(bytes_of(fast) == bytes_of(expected.tensors.at(output_of(name))))
            << inputs.name;
      }
    }
  }
}

}  // namespace
}  // namespace fp8check::testing::attention_shapes_test
