// Replay as a verdict: real kernels' outputs, changes to them, and right kernels that it must not
// fail.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <numeric>

#include "core/random_data.h"
#include "fast/parallel.h"
#include "io/file.h"
#include "selftest/selftest.h"
#include "support/paths.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::attention_replay_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

struct Capture {
  const char* name;
  const char* tiling;  // from the kernel's source
  Method method;
};
const std::vector<Capture> kCaptures{
    {"attention-triton-s200-d128", "tile:64,", Method::replay},
    {"attention-triton-s257-d64", "tile:128,", Method::replay},
    {"attention-sdpa-cudnn-s260-d128", "tile:128,", Method::replay},
    {"attention-sdpa-flash-s260-d128", "tile:128,splits:", Method::bound},
    {"paged-vllm-unified-bf16-decode-d128", "tile:16,splits:16", Method::replay},
    {"paged-vllm-unified-e4m3-prefill-d128", "tile:32,", Method::replay}};

Verdict verdict_on(const Case& judged) { return verify(judged, Depth::verdict); }

// The case, with these elements of its output changed.
Case changed(Case judged, int64_t first, int64_t count, int64_t step,
             const std::function<void(Tensor&, int64_t)>& change) {
  Tensor& out = judged.tensors.at("out") = clone(judged.tensors.at("out"));
  for (int64_t i = 0; i < count; ++i) change(out, first + i * step);
  return judged;
}

// The case, with `count` rows times a gain.
Case with_gain(const Case& judged, double gain, int64_t first, int64_t count = 1,
               int64_t step = 1) {
  const int64_t columns = judged.tensors.at("out").shape()[3];
  return changed(judged, first, count, step, [&](Tensor& out, int64_t row) {
    for (int64_t i = row * columns; i < (row + 1) * columns; ++i)
      out.set_value(i, out.value(i) * gain);
  });
}

// The position of the element of median magnitude in a row.
int64_t ordinary_element(const Tensor& out, int64_t row) {
  std::vector<int64_t> all(out.shape()[3]);
  std::iota(all.begin(), all.end(), row * std::ssize(all));
  std::ranges::sort(all, {}, [&](int64_t i) { return std::abs(out.value(i)); });
  return all[all.size() / 2];
}

class RealKernel : public ::testing::TestWithParam<Capture> {};

TEST_P(RealKernel, IsReplayedAndFailsOnceItIsChanged) {
  const Case real = capture(GetParam().name);
  const Verdict right = verdict_on(real);
  EXPECT_EQ(right.status, Status::pass) << text_of(right);
  EXPECT_EQ(right.method, GetParam().method);
  EXPECT_THAT(right.schedule, HasSubstr(GetParam().tiling));
  EXPECT_LT(right.passing_gain.value_or(0), 0.01);

  const Tensor& out = real.tensors.at("out");
  const int64_t queries = out.shape()[1], heads = out.shape()[2];
  const int64_t row = queries * 2 / 3 * heads + 1;
  const auto place_of = [](const Case& judged) {
    const Verdict verdict = verdict_on(judged);
    EXPECT_EQ(verdict.status, Status::fail);
    EXPECT_TRUE(verdict.altered);
    return verdict.worst.empty() ? Shape{} : verdict.worst.front().index;
  };
  const int64_t element = ordinary_element(out, row);
  EXPECT_THAT(place_of(changed(real, element, 1, 1,
                               [](Tensor& x, int64_t i) { x.set_code(i, x.code(i) + 4); })),
              ElementsAre(0, row / heads, 1, element % out.shape()[3]));
  EXPECT_THAT(place_of(with_gain(real, 1.03, row)), ElementsAre(0, row / heads, 1, ::testing::_));
  EXPECT_THAT(place_of(with_gain(real, 1.01, 1, queries, heads)),
              ElementsAre(0, ::testing::_, 1, ::testing::_));
}

INSTANTIATE_TEST_SUITE_P(AttentionReplay, RealKernel, ::testing::ValuesIn(kCaptures),
                         [](const auto& each) { return std::to_string(each.index); });

Case realistic(const std::string& shape, const Keys& keys, const std::string& arch = "sm_90") {
  return case_of_kind(request_for("attention", arch, {shape}, keys), "realistic");
}

Case with_schedule(Case inputs, const std::string& schedule) {
  inputs.keys["schedule"] = schedule;
  Case filled = reference(inputs);
  filled.keys.erase("schedule");
  return filled;
}

TEST(AttentionReplay, FindsAGainOnEveryRow) {
  const Case real = capture("attention-triton-s257-d64");
  EXPECT_EQ(verdict_on(with_gain(real, 0.99, 0, 257 * 2)).status, Status::fail);
}

TEST(AttentionReplay, NoKeyIsOfferedForAChangedRow) {
  const TempDir folder;
  save_case(with_gain(capture("paged-vllm-unified-bf16-decode-d128"), 1.01, 3),
            folder / "x.safetensors");
  const Finished run = run_fp8check("verify " + (folder / "x.safetensors").string());
  EXPECT_THAT(run.out, AllOf(HasSubstr("the row out[0,0,3] is 1.01 times what its schedule gives"),
                             ::testing::Not(HasSubstr("passes with"))));
}

TEST(AttentionReplay, ARowWithItsOwnSplitsIsReplayedAndOneWithUnevenSplitsGetsTheBound) {
  const Case inputs = realistic("2x4x700x2x2x64", {{"p_scale", "256"}});
  const auto mixed = [&](const Case& other) {
    return changed(with_schedule(inputs, "tile:32"), 64, 64, 1, [&](Tensor& out, int64_t i) {
      out.set_code(i, other.tensors.at("out").code(i));
    });
  };
  const Case own = mixed(with_schedule(inputs, "tile:32,splits:8"));
  EXPECT_EQ(verdict_on(own).method, Method::replay);
  EXPECT_THAT(verdict_on(own).notes,
              ElementsAre("in 1 row, other tiles, KV splits or instructions match"));
  EXPECT_EQ(verdict_on(with_gain(own, 1.03, 1)).status, Status::fail);

  const Verdict uneven = verdict_on(mixed(run({{.tile = 32, .splits = 5, .uneven = 1}}, inputs)));
  EXPECT_EQ(uneven.status, Status::pass);
  EXPECT_EQ(uneven.method, Method::bound);
  EXPECT_THAT(uneven.notes, Contains(StartsWith("no schedule fits 1 of 16 rows")));
}

TEST(AttentionReplay, AKernelOutsideTheFamilyGetsTheBound) {
  const Verdict verdict =
      verdict_on(run({{.tile = 17, .splits = 5, .uneven = 1}}, realistic("1x8x700x2x1x64", {})));
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_EQ(verdict.schedule, "");
  EXPECT_THAT(verdict.notes, ElementsAre(StartsWith("no schedule fits, so")));
  EXPECT_GT(verdict.passing_gain, 0.02);
}

TEST(AttentionReplay, AnAssumedUnitGivesNoReplayVerdictButStillShowsAGain) {
  const Case filled = run({}, realistic("1x8x300x2x1x64", {}, "gfx950"));
  EXPECT_EQ(verdict_on(filled).method, Method::bound);
  EXPECT_EQ(verdict_on(with_gain(filled, 1.03, 5)).status, Status::fail);
}

TEST(AttentionReplay, SumsThatStayInTheNarrowUnitNeedTheirKey) {
  Case filled =
      with_schedule(realistic("1x8x600x2x1x64", {{"accumulate", "fast"}}), "sums:chained");
  EXPECT_EQ(verdict_on(filled).method, Method::replay);
  filled.keys.erase("accumulate");
  EXPECT_THAT(verdict_on(filled).confirmed, ElementsAre("no-promotion"));
}

TEST(AttentionReplay, ShowsAUnitThatIsNotTheOneDemanded) {
  Case filled = with_schedule(realistic("1x8x300x2x1x128", {}), "qk:widened-f16,pv:widened-f16");
  EXPECT_EQ(verdict_on(filled).unit, "mma.sync or widened-f16");
  filled.keys["unit"] = "wgmma";
  EXPECT_THAT(verdict_on(filled).diagnosis, Contains("silent-fallback"));
}

TEST(AttentionReplay, ShowsThatUnitInOneHeadAlone) {
  const Case inputs = realistic("1x8x300x2x2x128", {});
  const Case wide = with_schedule(inputs, "qk:mma.sync,pv:mma.sync");
  Case mixed =
      changed(with_schedule(inputs, "built-in"), 0, 8 * 256, 1, [&](Tensor& out, int64_t i) {
        if (i % 256 >= 128) out.set_code(i, wide.tensors.at("out").code(i));
      });
  EXPECT_EQ(verdict_on(mixed).status, Status::pass);
  mixed.keys["unit"] = "wgmma";
  EXPECT_THAT(verdict_on(mixed).diagnosis, Contains("silent-fallback"));
  mixed.keys["schedule"] = "qk:mma.sync";
  EXPECT_THAT([&] { verdict_on(mixed); }, ThrowsMessage<Error>(HasSubstr("demands wgmma")));
}

// Splits of one key would cast every weight exactly.
TEST(AttentionReplay, NoScheduleFitsWeightsThatWereNotCast) {
  const FlashKernel uncast{.misread = [](Attention& x) { x.contract.weights = Dtype::f32; }};
  EXPECT_EQ(verdict_on(run(uncast, realistic("1x8x60x2x1x64", {{"p_scale", "256"}}))).schedule, "");
}

TEST(AttentionReplay, AHeadThatShowsNoTilingHidesNoOther) {
  Case inputs = realistic("1x8x300x2x2x64", {{"p_scale", "256"}});
  Tensor& v = inputs.tensors.at("v");
  for (int64_t i = 0; i < v.size(); ++i) v.set_value(i, i % 128 < 64 ? 0 : v.value(i));
  EXPECT_EQ(verdict_on(with_gain(run({}, inputs), 1.01, 1, 8, 2)).status, Status::fail);
}

TEST(AttentionSchedule, TheReportedOneGivesTheCapturesBitsAndIsThenDemanded) {
  const Case real = capture("paged-vllm-unified-e4m3-prefill-d128");
  Case named = real;
  named.keys["schedule"] = verdict_on(real).schedule;
  EXPECT_EQ(bytes_of(reference(named).tensors.at("out")), bytes_of(real.tensors.at("out")));
  EXPECT_EQ(verdict_on(named).method, Method::replay);
  const auto next_code = [](Tensor& x, int64_t i) { x.set_code(i, x.code(i) + 1); };
  EXPECT_EQ(verdict_on(changed(named, 77, 1, 1, next_code)).wrong, 1);
}

TEST(AttentionSchedule, TheEmulatedKernelHasTheBuiltInOne) {
  for (const Keys& keys : std::vector<Keys>{
           {},
           {{"causal", "true"}, {"window", "70"}, {"k_starts", "true"}, {"p_scale", "per-tile"}},
           {{"unit", "widened-f16"}, {"p_scale", "100"}, {"prescale", "q"}},
           {{"q_dtype", "f16"},
            {"dequantize", "f16"},
            {"score_dtype", "f16"},
            {"prescale", "qk"}}}) {
    Request request = request_for("paged-attention", "sm_90", {"2x20x200x4x2x80x16"}, keys);
    request.keys.insert({{"schedule", "built-in"}, {"out_dtype", "f32"}});
    Tampered kernel("sm_90", [](const fp8check_call& call, const auto& run) { return run(call); });
    Case inputs = case_of_kind(request, "realistic");
    const Verdict verdict = kernel.subject().run(inputs);
    EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
    EXPECT_EQ(verdict.method, Method::replay);
  }
}

TEST(AttentionSchedule, ABadOneIsRefusedWithItsCause) {
  for (const auto& [text, cause] :
       std::map<std::string, std::string>{{"", "is empty"},
                                          {"flash", "a list such as"},
                                          {"tiles:32", "did you mean 'tile'"},
                                          {"lanes:", "a list such as"},
                                          {"tile:x", "must be a number"},
                                          {"tile:24", "multiple of 16"},
                                          {"tile:32,tile:64", "twice"},
                                          {"lanes:2-2", "twice"},
                                          {"qk:mfma", "wgmma"},
                                          {"sums:chained", "accumulate=fast"},
                                          {"p_scale:16", "the contract's p_scale"},
                                          {"tile:all,pv:mma.sync,splits:any", "split_multiple"},
                                          {"v_scale:after-round", "v_scale_at"}}) {
    const Request request = request_for("attention", "sm_90", {}, {{"schedule", text}});
    EXPECT_THAT([&] { contract_of(request); }, ThrowsMessage<Error>(HasSubstr(cause))) << text;
  }
  EXPECT_THAT(
      [] {
        contract_of(request_for("attention", "gfx942", {}, {{"schedule", "exp2:approx"}}));
      },
      ThrowsMessage<Error>(HasSubstr("no model")));
}

// Gives V, and the logits, the kinds of structure in which other casts look most like a fault.
void reshape(Case& inputs, Random random) {
  Tensor& v = inputs.tensors.at(inputs.tensors.contains("v") ? "v" : "v_cache");
  v = clone(v);
  const int64_t kind = random.below(8);
  const int64_t columns = v.shape().back();
  for (int64_t i = 0; i < v.size(); ++i) {
    const double x = v.value(i);
    const double of_column = random.fork(i % columns).normal();
    const double of_key = Random(i / columns).normal();
    const std::array<double, 8> kinds{
        x,
        x / 4 + 32 * of_column,                         // a common mean
        std::abs(x),                                    // one sign
        Random(i).below(300) == 0 ? 200 : x / 32,       // outliers
        x * std::exp2(2 * of_column) / 16,              // columns of unlike sizes
        Random(i).below(5) < 2 ? 0 : x,                 // zeros
        i % columns == 3 ? x : 8 * of_key * of_column,  // one column is unlike all others
        x * std::exp2(2 * of_key) / 16};                // keys of unlike sizes
    if (std::isfinite(x)) v.set_value(i, std::clamp(kinds[kind], -200.0, 200.0));
  }
  Tensor& scale = inputs.tensors.at("k_scale") = clone(inputs.tensors.at("k_scale"));
  const double sharpness = one_of(random, {0.02, 0.3, 1.0, 1.0, 3.0, 8.0});
  for (int64_t i = 0; i < scale.size(); ++i) scale.set_value(i, scale.value(i) * sharpness);
}

void expect_no_false_alarm(int64_t first, int64_t cases) {
  std::atomic<int64_t> replayed = 0, in_part = 0;
  fast::parallel_for(cases, [&](int64_t i) {
    const Random random = Random(first + i);
    const Operation& operation =
        find_operation((first + i) % 4 == 0 ? "paged-attention" : "attention");
    const CpuKernel kernel = operation.faults().right_kernel(operation, random.fork(0));
    Request request = kernel.request;
    request.seed = first + i;
    Case filled = with_blank_outputs(case_of_kind(request, "realistic"));
    reshape(filled, random.fork(1));
    kernel.run(filled);
    const Verdict verdict = verdict_on(filled);
    EXPECT_NE(verdict.status, Status::fail)
        << first + i << ", V of kind " << random.fork(1).below(8) << ": " << kernel.description
        << '\n'
        << flags_of(request) << '\n'
        << text_of(verdict);
    replayed += verdict.schedule.empty() ? 0 : 1;
    in_part += !verdict.schedule.empty() && std::ranges::any_of(verdict.notes, [](const auto& x) {
      return x.starts_with("no schedule fits");
    });
  });
  fmt::print("A schedule fits {} of {} cases, and {} of those only in part.\n", replayed.load(),
             cases, in_part.load());
  EXPECT_GT(replayed, cases / 3);
  EXPECT_GT(in_part, cases / 20);
}

TEST(AttentionReplay, CorrectKernelsPassOnAwkwardValues) { expect_no_false_alarm(0, 300); }

TEST(SlowAttentionReplay, CorrectKernelsPassOnAwkwardValues) {
  expect_no_false_alarm(200000, 40000);
}

}  // namespace
}  // namespace fp8check::testing::attention_replay_test
