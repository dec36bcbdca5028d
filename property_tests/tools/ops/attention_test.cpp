// Attention's probes and bound, against kernels that share no code with them.
#include "fast/attention.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/tensors.h"
#include "numerics/exp2.h"
#include "ops/attention/judge.h"
#include "oracle/oracle.h"
#include "support/property.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::attention_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

const Keys kUnscaled{{"p_scale", "1"}};
const Keys kScaledBy256{{"p_scale", "256"}};
const Keys kBf16{{"p_dtype", "bf16"}};

Keys operator+(Keys first, const Keys& second) {
  first.insert(second.begin(), second.end());
  return first;
}

struct Control {
  Keys keys;
  FlashSchedule schedule;
};

std::vector<Control> controls() {
  const Keys causal{{"causal", "true"}};
  const Keys ragged{{"k_lens", "true"}, {"q_lens", "true"}};
  return {
      {{}, {.tile = 0, .natural = true}},
      {kUnscaled, {.tile = 0, .natural = true}},
      {causal, {.tile = 32, .approximate = true}},
      {ragged, {.tile = 16, .descending = true, .narrow = true}},
      {kUnscaled + causal + ragged,
       {.tile = 128, .descending = true, .lazy = 8, .polynomial = true}},
      {causal + Keys{{"window", "1"}, {"scales", "kv-head"}}, {.splits = 2, .merges_logs = true}},
      {{{"window", "45"}}, {.natural = true, .scales_first = true, .totals_casts = true}},
      {kScaledBy256 + causal, {.tile = 128, .descending = true, .fused = true, .narrow = true}},
      {kScaledBy256 + ragged, {.tile = 256, .splits = 7, .lazy = 0.8F, .approximate = true}},
      {kScaledBy256 + Keys{{"out_dtype", "f32"}}, {.tile = 0, .narrow = true}},
      {kScaledBy256 + Keys{{"accumulate", "fast"}}, {.narrow = true}},
      {{{"p_scale", "448"}, {"causal", "top-left"}, {"out_dtype", "f16"}},
       {.descending = true, .splits = 3}},
      {{{"p_scale", "100"}}, {.tile = 32}},
      {causal + Keys{{"p_scale", "per-tile"}, {"window", "100"}}, {.narrow = true}},
      {{{"p_scale", "per-tile"}, {"q_dtype", "e5m2"}}, {.tile = 16, .splits = 64}},
      {kBf16 + causal, {.tile = 0, .natural = true, .scales_first = true, .normalizes = true}},
      {kBf16 + ragged,
       {.descending = true, .splits = 5, .lazy = 8, .polynomial = true, .narrow = true}},
      {kBf16 + Keys{{"q_dtype", "bf16"}}, {.tile = 32, .fused = true, .totals_casts = true}},
      {{{"p_dtype", "f16"}, {"q_dtype", "f16"}, {"out_dtype", "f16"}},
       {.tile = 0, .splits = 4, .normalizes = true}},
  };
}

void expect_controls_pass(const std::vector<std::string>& shapes, uint64_t seed) {
  int number = 0;
  for (const auto& [keys, schedule] : controls()) {
    Request request = request_for("attention", "sm_90", shapes, keys);
    request.seed = seed;
    if (const auto failure = first_failure(cases_of(request), FlashKernel{schedule})) {
      ADD_FAILURE() << "control " << number << '\n' << text_of(verify(*failure));
    }
    ++number;
  }
}

// By row.
std::map<int64_t, RowEstimate> estimates_of(const Attention& attention) {
  std::map<int64_t, RowEstimate> all;
  std::mutex mutex;
  fast::estimate(attention, [&](std::span<const fast::EstimatedRows> groups) {
    const std::scoped_lock lock(mutex);
    for (const auto& [rows, estimate] : groups) {
      for (const int64_t row : rows) all[row] = estimate;
    }
  });
  return all;
}

TEST(Attention, CorrectKernelsPass) {
  expect_controls_pass({"1x2x529x2x1x64", "3x19x37x2x2x32"}, 1);
}

TEST(SlowAttention, CorrectKernelsPassEveryQuickCase) { expect_controls_pass({}, 2); }

// Whether a fault stays within what these weights allow: see docs/attention.md.
bool is_legal_under(const Keys& weights, const Fault<FlashKernel>& listed) {
  using enum FlashHooks::What;
  const FlashHooks fault = listed.applied_to({}).hooks;
  const bool in_f16 = fault.what == rounds && fault.format == Dtype::f16;
  if (weights == kScaledBy256) return false;
  if (fault.of == FlashHooks::rescale ||
      (in_f16 && fault.of >= FlashHooks::products && fault.of <= FlashHooks::partials))
    return true;
  return weights == kBf16 &&
         ((fault.of == 'p' && fault.what != truncates && fault.format == Dtype::bf16) ||
          fault.what == moves_tie || fault.what == normalizes_first ||
          fault.what == never_promotes || fault.of == FlashHooks::inverse ||
          listed.kind == FaultKind::silent_fallback);
}

// The self-test runs each fault under one contract, and lets realistic data help.
TEST(SlowAttention, ProbesCatchEachFaultUnderEveryKindOfWeights) {
  for (const Keys& weights : {kScaledBy256, Keys{{"p_scale", "per-tile"}}, kBf16}) {
    for (const Fault<FlashKernel>& fault : attention_faults(false)) {
      if (fault.keys.contains("p_scale") || fault.keys.contains("p_dtype")) continue;
      if (is_legal_under(weights, fault)) continue;
      const std::string shape = shape_for(fault);
      std::vector<Case> cases =
          cases_of(request_for("attention", "sm_90", {shape}, fault.keys + weights));
      std::erase_if(cases, [](const Case& x) { return x.probe == "realistic"; });
      const auto mutant = [&](const Case& inputs) {
        Case filled = with_blank_outputs(inputs);
        fault.applied_to({schedules_for(fault).front()})
            .run(attention_in(filled), filled.tensors.at("out"));
        return filled;
      };
      EXPECT_TRUE(first_failure(cases, mutant)) << fault.id << ", with " << weights.begin()->second;
    }
  }
}

FlashKernel dropping(int64_t key) {
  return {.hooks = {.what = FlashHooks::What::drops_key, .amount = static_cast<double>(key)}};
}

TEST(Attention, ADroppedKeyIsNamed) {
  const Request request = request_for("attention", "sm_90", {"2x1x2000x1x1x64"}, kScaledBy256);
  const Verdict verdict = verify(run(dropping(1571), case_of_kind(request, "census")));
  EXPECT_EQ(verdict.wrong, 2);  // one in each sequence
  EXPECT_THAT(verdict.diagnosis, ::testing::ElementsAre("key-dropped"));
}

TEST(PagedAttention, AFailureNamesItsHeadAndPage) {
  const Case inputs =
      case_of_kind(request_for("paged-attention", "sm_90", {"1x1x100x2x2x128x16"}), "census");
  const auto block = static_cast<int64_t>(inputs.tensors.at("block_table").value(3));
  const Verdict verdict = verify(misread(inputs, [&](Case& x) {
    Tensor& v = x.tensors.at("v_cache");
    for (int64_t i = 0; i < 16 * 128; ++i)
      v.set_code(((block * 16 + i / 128) * 2 + 1) * 128 + i % 128, 0);
  }));
  EXPECT_THAT(verdict.where, HasSubstr("head 1 of 2"));
  EXPECT_THAT(verdict.where, HasSubstr(fmt::format("keys 48-63, in page 3 (block {})", block)));
}

// The second half of each dimension that the outputs do not sum over.
TEST(Attention, ACroppedCaseKeepsItsOutputs) {
  for (const Request& request :
       {request_for("attention", "cpu", {"2x2x40x4x2x32"},
                    {{"k_lens", "true"}, {"q_lens", "true"}}),
        request_for("paged-attention", "cpu", {"2x2x40x4x2x32x4"},
                    {{"k_starts", "true"}, {"cache_layout", "classic"}})}) {
    const Operation& operation = find_operation(request.kernel);
    const Case inputs = case_of_kind(request, "realistic");
    const Tensor whole = reference(inputs).tensors.at("out");
    for (const auto& [axis, of_out] : {std::pair<size_t, size_t>(0, 0), {1, 1}, {4, 2}}) {
      const Tensor part =
          reference(operation.cropped(inputs, axis, 1, 1).value_or(inputs)).tensors.at("out");
      ASSERT_EQ(part.size(), whole.size() / 2);
      for (int64_t i = 0; i < part.size(); ++i) {
        Shape at = index_in(part.shape(), i);
        at[of_out] += part.shape()[of_out];
        ASSERT_EQ(part.code(i), whole.code(((at[0] * 2 + at[1]) * 4 + at[2]) * 32 + at[3])) << axis;
      }
    }
    for (const size_t axis : {2, 5}) {
      EXPECT_EQ(operation.lengths(operation.cropped(inputs, axis, 16, 16).value_or(inputs))[axis],
                16);
    }
  }
}

// No signature allows it, but the CPU kernel and the judge must not take one size for the other.
TEST(Attention, ValuesMayBeNarrowerThanKeys) {
  for (const Keys& keys : {Keys{}, kBf16}) {
    const Case inputs =
        case_of_kind(request_for("attention", "sm_90", {"2x3x70x4x2x48"}, keys), "realistic");
    Attention attention = attention_in(inputs);
    attention.v = {part_of(inputs.tensors.at("v"), 3, 0, 32), Cache::Layout::nhd};
    const FlashKernel kernel{{.tile = 16, .splits = 2, .narrow = true}};
    Tensor out(Dtype::bf16, {2, 3, 4, 32});
    kernel.run(attention, out);
    const Tensor wide = part_of(run(kernel, inputs).tensors.at("out"), 3, 0, 32);
    for (int64_t i = 0; i < out.size(); ++i) ASSERT_EQ(out.code(i), wide.code(i)) << i;
    EXPECT_EQ(judge_attention(attention, out, logit_units(inputs)).status, Status::pass);
    out.set_value(out.size() - 1, 1000);
    EXPECT_EQ(judge_attention(attention, out, logit_units(inputs)).wrong, 1);
  }
}

TEST(Attention, QuickStaysUnderItsBudget) {
  for (const char* kernel : {"attention", "paged-attention"}) {
    int64_t listed = 0, covering = 0;
    for (const PlannedCase& planned : plan(request_for(kernel, "cpu"))) {
      (planned.is_covering ? covering : listed) +=
          find_operation(kernel).multiply_adds(planned.make());
    }
    EXPECT_LT(listed, 1'050'000'000) << kernel;
    EXPECT_LT(covering, listed * 3 / 4) << kernel;
  }
}

// Each shape takes several passes of the census, or has one row to a head.
TEST(Attention, AnyOneDroppedKeyIsCaught) {
  for_all(12, [] {
    const int64_t keys = draw_from({700, 4100, 9000});
    const int64_t key = draw(0, keys - 1);
    Request request = request_for("attention", "sm_90", {fmt::format("B=1,Sk={},Hq=1,D=64", keys)},
                                  draw_from({Keys{}, kUnscaled, kScaledBy256, kBf16}));
    request.seed = draw_seed();
    return first_failure(cases_of(request, "census"), dropping(key))
               ? ""
               : fmt::format("key {} of {}", key, keys);
  });
}

// `weights` and `unit` allow two values for an element, and tell them apart in another way.
// The weights of `ramp` are not exact, and the faults that it finds are large. The sums of
// `rescale`, `flat` and the dense probes cancel, and `deep` has logits that f32 barely holds.
// The second pass of `run-precision` fills a unit with products. `end-peak` has the least weights.
// `survey` has dense operands, and the terms of an element lie together.
TEST(Attention, ProbesHoldEachElementToAboutOneUlp) {
  for (const Keys& keys : {kUnscaled, kScaledBy256, kBf16}) {
    for (const PlannedCase& planned :
         plan(request_for("attention", "sm_90", {"1x2x4069x2x1x128"}, keys))) {
      const auto is = [&](const char* kind) {
        return planned.name.find(kind) != std::string::npos;
      };
      if (is("realistic") || is("weights") || is("unit") || is("ramp") || is("rescale") ||
          is("flat") || is("dense-v") || is("dense-qk") || is("deep") || is("end-peak") ||
          is("survey") || (is("run-precision") && planned.name.ends_with("-2")))
        continue;
      std::vector<double> limits;  // in ULPs of the smallest value of a binade
      const Attention attention = attention_in(planned.make());
      for (const auto& [row, estimate] : estimates_of(attention)) {
        for (const AttentionEstimate& x : estimate.elements) {
          if (std::abs(x.exact / attention.v_scales.front()) > 1e-8)
            limits.push_back((x.high - x.low) / 2 / std::abs(x.exact) * 128);
        }
      }
      std::ranges::sort(limits);
      EXPECT_LT(limits.at(limits.size() * 9 / 10), 1) << planned.name;
    }
  }
}

TEST(Attention, ReportsTheWeightsAndTheUnitApart) {
  const auto judged = [](const std::string& kind, const Keys& keys, const FlashSchedule& schedule,
                         const std::string& arch = "sm_90") {
    return verify(
        run({schedule}, case_of_kind(request_for("attention", arch, {"Sk=300"}, keys), kind)));
  };
  EXPECT_EQ(judged("weights", {}, {}).weights, "e4m3");
  EXPECT_EQ(judged("weights", {}, {}).unit, "undetermined");
  EXPECT_EQ(judged("weights", kBf16, {}).weights, "wider than e4m3");
  EXPECT_EQ(judged("census", {}, {}).weights, "undetermined");
  EXPECT_EQ(judged("unit", {}, {.narrow = true}).unit, "wgmma");
  EXPECT_EQ(judged("unit", {}, {}).unit, "mma.sync or widened-f16");
  EXPECT_EQ(judged("unit", {}, {}, "gfx1201").unit, "undetermined");
  EXPECT_EQ(judged("unit", {{"unit", "wgmma"}}, {.narrow = true}).status, Status::pass);
  EXPECT_THAT(judged("unit", {{"unit", "wgmma"}}, {}).diagnosis, Contains("silent-fallback"));
  EXPECT_THAT(judged("unit", kUnscaled + Keys{{"unit", "wgmma"}}, {}).diagnosis,
              Contains("silent-fallback"));
  EXPECT_THAT(judged("unit", {{"unit", "mma.sync"}}, {.narrow = true}).diagnosis,
              Contains("silent-fallback"));
}

TEST(Attention, ACaptureFailsWithOneHeadTenPercentHigh) {
  for (const char* name : {"attention-triton-s200-d128", "attention-triton-s257-d64"}) {
    Case changed = capture(name);
    EXPECT_EQ(verify(changed).status, Status::pass);
    Tensor& out = changed.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      if (i / out.shape()[3] % out.shape()[2] == 1) out.set_value(i, out.value(i) * 1.1);
    }
    const Verdict verdict = verify(changed);
    EXPECT_EQ(verdict.status, Status::fail) << name;
    EXPECT_THAT(verdict.where, HasSubstr("head 1 of")) << name;
  }
}

TEST(Attention, AFailureInAggregateAloneHasAMap) {
  Case changed = reference(case_of_kind(
      request_for("attention", "sm_90", {"1x96x300x2x1x64"}, kScaledBy256), "realistic"));
  Tensor& out = changed.tensors.at("out");
  const auto estimates = estimates_of(attention_in(changed));
  for (int64_t i = 0; i < out.size(); ++i) {
    const AttentionEstimate& x = estimates.at(i / 64).elements[i % 64];
    if (i / 64 % 2 == 1) out.set_value(i, std::clamp(x.exact * 1.15, x.low, x.high));
  }
  const Verdict verdict = verify(changed);
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_EQ(verdict.wrong, 0);
  EXPECT_EQ(verdict.maps.size(), 1);
  EXPECT_THAT(verdict.where, HasSubstr("head 1 of 2"));
}

TEST(Attention, TwoToIsAccurate) {
  for (int i = 0; i < 11000; ++i) {
    const double x = -130 + 0.01237 * i;
    ASSERT_NEAR(two_to(x) / std::exp2(x), 1, 0x1p-50) << x;
  }
  EXPECT_EQ(two_to(-37), 0x1p-37);
}

Case draw_small_case() {
  const std::vector<Keys> roundings{
      {},
      kUnscaled,
      kScaledBy256,
      kBf16,
      {{"prescale", "q"}},
      {{"q_dtype", "e5m2"}, {"p_scale", "per-tile"}},
      {{"dequantize", "f16"}, {"score_dtype", "f16"}},
      {{"q_dtype", "bf16"}, {"dequantize", "bf16"}, {"prescale", "qk"}, {"score_dtype", "bf16"}}};
  const bool paged = draw_flag();
  Keys keys = draw_from(roundings);
  keys["causal"] = draw_from({"false", "true", "top-left"});
  keys["window"] = std::to_string(draw_flag() ? 0 : draw(1, 30));
  keys["q_lens"] = keys[paged ? "k_starts" : "k_lens"] = "true";
  keys["out_dtype"] = "f32";
  if (paged) keys["cache_layout"] = draw_from({"nhd", "hnd", "classic"});
  const std::string shape =
      fmt::format("Sq={},Sk={},Hq=2,Hkv={},D=16", draw(1, 4), draw(1, 40), draw(1, 2));
  Request request = request_for(paged ? "paged-attention" : "attention", "cpu", {shape}, keys);
  request.seed = draw_seed();
  return draw_flag() ? case_of_kind(request, "realistic") : draw_from(plan(request)).make();
}

TEST(Attention, TheModelAndItsFastPathAgreeWithTheOracle) {
  for_all(40, []() -> std::string {
    const Case computed = reference(draw_small_case());
    if (verify(computed).status == Status::fail) return text_of(verify(computed));
    const Attention attention = attention_in(computed);
    const auto fast = estimates_of(attention);
    for (int64_t index = 0; index < std::ssize(attention.k_scales); ++index) {
      const Head head(attention, index);
      const HeadFacts facts(head);
      const Query query = head.query(draw(0, head.rows() - 1));
      const Logits logits(head, facts, query, head.dots(query));
      if (!logits.finite) continue;
      const RowEstimate scalar = estimate(head, facts, query, logits, 0);
      const auto exact = oracle::attention_row(attention, query.row, false);
      const auto cast = oracle::attention_row(attention, query.row, true);
      for (int64_t d = 0; d < attention.d(); ++d) {
        const AttentionEstimate& x = scalar.elements[d];
        const AttentionEstimate& y = fast.at(query.row).elements[d];
        const double width = x.high - x.low;
        const double got = computed.tensors.at("out").value(query.row * attention.d() + d);
        if (!std::isfinite(width + got)) continue;
        const bool agrees =
            std::abs(x.exact - exact[d]) <= 1e-6 * width &&
            std::abs(y.exact - exact[d]) <= 1e-6 * width &&
            std::abs(got - cast[d]) <= 1e-3 * width && x.low <= cast[d] && cast[d] <= x.high &&
            y.low <= x.low + 1e-6 * width && y.high >= x.high - 1e-6 * width &&
            (attention.contract.p_scale_per_tile || y.high - y.low <= 1.001 * width);
        if (!agrees) return fmt::format("{}: row {}, column {}", computed.name, query.row, d);
      }
    }
    return "";
  });
}

TEST(Attention, NanStaysWhereItIsSeen) {
  Case inputs = case_of_kind(
      request_for("attention", "cpu", {"1x4x4x1x1x16"}, {{"causal", "true"}}), "realistic");
  inputs.tensors.at("v").set_value(2 * 16 + 5, NAN);  // key 2, column 5
  const auto with = [&](int64_t query, int64_t column, double value) {
    Case changed = reference(inputs);
    changed.tensors.at("out").set_value(query * 16 + column, value);
    return verify(changed).status;
  };
  EXPECT_EQ(with(0, 5, NAN), Status::pass);  // a weight of zero times NaN
  EXPECT_EQ(with(3, 5, 0), Status::fail);
  EXPECT_EQ(with(3, 6, NAN), Status::fail);
}

TEST(Attention, OnlyA16BitQueryMayLackItsScale) {
  const auto without_scale = [](const Keys& keys) {
    Case made = case_of_kind(request_for("attention", "sm_90", {"1x4x40x2x1x16"}, keys), "offset");
    made.tensors.erase("q_scale");
    return made;
  };
  Case wide = without_scale(kBf16 + Keys{{"q_dtype", "bf16"}});
  EXPECT_EQ(Subject::backend("emulated", "sm_90").run(wide).status, Status::pass);
  EXPECT_EQ(wide.tensors.at("q_scale").value(0), 1);
  EXPECT_THAT([&] { reference(without_scale({})); },
              ThrowsMessage<Error>(HasSubstr("'q_scale' is missing")));
}

Verdict judge_misread(const Case& inputs, const std::function<void(Case&)>& change) {
  return verify(misread(inputs, change));
}

void add_to(Tensor& tensor, int64_t index, double step) {
  tensor.set_value(index, tensor.value(index) + step);
}

TEST(PagedAttention, CatchesAMisreadTableOrLength) {
  const Case inputs = case_of_kind(
      request_for("paged-attention", "gfx942", {"Sk=2000,D=64"}, {{"k_starts", "true"}}), "census");
  const auto status = [&](const char* tensor, int64_t index, double step) {
    return judge_misread(inputs, [&](Case& x) { add_to(x.tensors.at(tensor), index, step); })
        .status;
  };
  const Tensor& table = inputs.tensors.at("block_table");
  EXPECT_EQ(status("k_lens", 0, 0), Status::pass);
  EXPECT_EQ(status("k_lens", 0, -1), Status::fail);
  EXPECT_EQ(status("k_lens", 1, 1), Status::fail);
  EXPECT_EQ(status("k_starts", 0, 1), Status::fail);
  EXPECT_EQ(status("block_table", 50, table.value(51) - table.value(50)), Status::fail);
}

// Offsets as vLLM's cache kernels state them, for 2 heads of 32 and pages of 4.
TEST(PagedStore, PutsEachElementWhereItsLayoutSays) {
  const int64_t block = 2, position = 3, head = 1, d = 21;
  const int64_t nhd = ((block * 4 + position) * 2 + head) * 32 + d;
  const int64_t hnd = ((block * 2 + head) * 4 + position) * 32 + d;
  const int64_t classic_k = (((block * 2 + head) * 2 + d / 16) * 4 + position) * 16 + d % 16;
  const int64_t classic_v = ((block * 2 + head) * 32 + d) * 4 + position;
  for (const auto& [layout, k, v] :
       {std::tuple("nhd", nhd, nhd), {"hnd", hnd, hnd}, {"classic", classic_k, classic_v}}) {
    Case inputs = case_of_kind(request_for("paged-store", "cpu", {"1x1x2x32x4"},
                                           {{"cache_layout", layout}, {"scales", "tensor"}}),
                               "realistic");
    inputs.tensors.at("slots").set_value(0, block * 4 + position);
    for (const std::string name : {"k", "v"}) {
      inputs.tensors.at(name + "_scale").set_value(0, 0.5);
      inputs.tensors.at(name).set_value(head * 32 + d, 208);
    }
    const Case stored = reference(inputs);
    EXPECT_EQ(stored.tensors.at("out_k_cache").value(k), 416) << layout;
    EXPECT_EQ(stored.tensors.at("out_v_cache").value(v), 416) << layout;
  }
}

TEST(PagedStore, IsExact) {
  const auto made = [](const std::string& kind, const std::string& recipe) {
    return case_of_kind(request_for("paged-store", "sm_90", {}, {{"recipe", recipe}}), kind);
  };
  EXPECT_EQ(judge_misread(made("ties", "fms"), [](Case&) {}).status, Status::pass);
  EXPECT_EQ(
      judge_misread(made("ties", "fms"), [](Case& x) { x.keys["recipe"] = "vllm-cuda"; }).status,
      Status::fail);
  EXPECT_EQ(judge_misread(made("positions", "fms"),
                          [](Case& x) {
                            x.tensors.at("slots").set_value(0, -1);
                            x.keys["recipe"] = "vllm-cuda";
                          })
                .status,
            Status::fail);

  // x * (1/s) in place of x / s: the products are stored under a scale of 1.
  const Verdict reciprocal = judge_misread(made("ties", "vllm-cuda"), [](Case& x) {
    x.keys["x_dtype"] = "f32";
    for (const std::string name : {"k", "v"}) {
      const Tensor values = x.tensors.at(name);
      Tensor& scales = x.tensors.at(name + "_scale");
      Tensor& scaled = x.tensors[name] = Tensor(Dtype::f32, values.shape());
      for (int64_t i = 0; i < values.size(); ++i) {
        const Shape at = index_in(values.shape(), i);
        scaled.set_value(
            i, values.value(i) *
                   (1 / static_cast<float>(scales.value(at[0] * values.shape()[2] + at[2]))));
      }
      for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, 1);
    }
  });
  EXPECT_EQ(reciprocal.status, Status::fail);

  Case stray = reference(made("positions", "vllm-cuda"));
  Tensor& out = stray.tensors.at("out_v_cache");
  const Tensor& slots = stray.tensors.at("slots");
  int64_t unused = 0;
  for (int64_t i = 0; i < slots.size(); ++i) {
    if (slots.value(i) == static_cast<double>(unused)) i = -1, ++unused;
  }
  const int64_t index = unused * out.shape()[2] * out.shape()[3];
  out.set_code(index, out.code(index) ^ 0x80);
  EXPECT_THAT(text_of(verify(stray)),
              HasSubstr("1 bytes of 'out_v_cache' changed outside the given slots"));
}

TEST(Attention, BadInputNamesTheEntry) {
  const auto refused = [](const std::string& kernel, const std::string& tensor, int64_t index,
                          double value) {
    Keys keys;
    if (kernel == "attention") keys[tensor] = "true";
    Case inputs = case_of_kind(request_for(kernel, "cpu", {"D=16"}, keys), "realistic");
    inputs.tensors.at(tensor).set_value(index, value);
    return [inputs] { reference(inputs); };
  };
  const auto says = [](const char* text) { return ThrowsMessage<Error>(HasSubstr(text)); };
  EXPECT_THAT(refused("attention", "k_lens", 1, 1025), says("k_lens[1] is 1025"));
  EXPECT_THAT(refused("attention", "q_lens", 0, -1), says("q_lens[0] is -1"));
  EXPECT_THAT(refused("paged-attention", "block_table", 66, 9999),
              says("block_table[1,2] is 9999"));
  EXPECT_THAT(refused("paged-attention", "block_table", 0, -1), says("block_table[0,0] is -1"));
  EXPECT_THAT(refused("paged-attention", "k_lens", 0, 1025), says("k_lens[0] is 1025"));
  EXPECT_THAT(refused("paged-store", "slots", 38, 9999), says("slots[1,1] is 9999"));
  EXPECT_THAT([] { plan(request_for("attention", "cpu", {"Hq=6,Hkv=4"})); },
              says("Hq=6 is not a multiple of Hkv=4"));
  EXPECT_THAT([] { plan(request_for("attention", "gfx942", {}, kScaledBy256)); },
              says("from 1 to 240"));

  Case odd_scale = capture("attention-triton-s200-d128");
  odd_scale.tensors["q_scale"] = Tensor(Dtype::f32, {1, 7});
  EXPECT_THAT([&] { verify(odd_scale); }, says("the second may be Hq or Hkv"));

  Case uneven = capture("attention-triton-s200-d128");
  for (const char* name : {"q", "out"})
    uneven.tensors[name] = Tensor(uneven.tensors[name].dtype(), {1, 200, 3, 128});
  EXPECT_THAT([&] { verify(uneven); },
              says("Hq=3 is not a multiple of Hkv=2, by the shape of 'q' and 'k'"));
}

}  // namespace
}  // namespace fp8check::testing::attention_test
