// Truncated and FP8 outputs, blocks of rows in `a`, and transposed operands.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "ops/gemm/faults.h"
#include "selftest/selftest.h"
#include "tools/gemm_kernels.h"
#include "tools/subjects.h"

namespace fp8check::testing::gemm_keys_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::ThrowsMessage;

const Keys::value_type kTruncating{"out_rounding", "toward-zero"};

Case with_keys(Case made, const Keys& keys) {
  for (const auto& [key, value] : keys) made.keys[key] = value;
  return made;
}

// An f32 reference whose low halves are cut off, as a kernel that packs the high ones does.
Case with_high_halves(const Case& made) {
  const Tensor wide = reference(with_keys(made, {{"out_dtype", "f32"}})).tensors.at("out");
  Case filled = with_blank_outputs(made);
  for (int64_t i = 0; i < wide.size(); ++i) filled.tensors["out"].set_code(i, wide.code(i) >> 16);
  return filled;
}

TEST(OutRounding, TruncationIsNamedAndThenPassesOnTheSameCases) {
  for (const char* kernel : {"blockscale", "mxfp8", "a8w8", "a16w16", "bmm", "linear"}) {
    Report report;
    for (const auto& planned : plan(request_for(kernel, "sm_90", {"6x24x288"}))) {
      const Case filled = with_high_halves(planned.make());
      const Verdict& verdict = report.cases.emplace_back(verify(filled));
      EXPECT_THAT(verdict.confirmed, ::testing::Not(Contains("ties-away"))) << verdict.name;
      const Verdict declared = verify(with_keys(filled, {kTruncating}));
      EXPECT_NE(declared.status, Status::fail) << text_of(declared);
    }
    ASSERT_EQ(report.status(), Status::fail) << kernel;
    EXPECT_EQ(likeliest_faults(report).front(), "truncation") << kernel;
  }
}

TEST(OutRounding, TowardZeroFailsAKernelThatRoundsToNearest) {
  for (const char* kernel : {"blockscale", "mxfp8", "a8w8", "a16w16"}) {
    const Request request = request_for(kernel, "gfx950", {"6x24x288"}, {kTruncating});
    const Case made = case_of_kind(request, "ties-sum");
    const Verdict verdict =
        verify(filled_by({.unit = exact_stand_in(), .rounding = Rounding::nearest_even}, made));
    EXPECT_EQ(verdict.method, Method::exact);
    EXPECT_THAT(verdict.diagnosis, Contains("not-truncated")) << kernel;
  }
}

// As aiter's split assembly kernels do. The probes are made for the default contract too.
TEST(OutRounding, TruncatedSlicesMayBeAddedInBf16) {
  const Keys keys{kTruncating, {"partials", "bf16"}, {"splits", "3"}};
  const GemmKernel kernel{.unit = exact_stand_in(), .partials = Dtype::bf16, .splits = 3};
  for (const Keys& planned_with : {keys, Keys{}}) {
    for (const auto& planned :
         plan(request_for("blockscale", "gfx942", {"6x24x768"}, planned_with))) {
      const Verdict verdict = verify(filled_by(kernel, with_keys(planned.make(), keys)));
      EXPECT_NE(verdict.status, Status::fail) << text_of(verdict);
    }
  }
}

TEST(NarrowPartials, HideNeitherTheRoundingNorTheBitsOfAScale) {
  const Keys bf16{{"partials", "bf16"}};
  const std::vector<std::pair<const char*, Keys>> contracts{
      {"blockscale", bf16},
      {"blockscale", {{"partials", "bf16"}, {"accumulate", "fast"}}},
      {"blockscale", {{"partials", "f16"}, {"out_dtype", "f16"}}},
      {"a8w8", bf16},
      {"a8w8", {{"partials", "bf16"}, {"a_dtype", "int8"}}}};
  for (auto [name, keys] : contracts) {
    for (const bool truncates : {false, true}) {
      if (truncates) keys.insert(kTruncating);
      const Request request = request_for(name, "gfx942", {"12x40x384"}, keys);
      const Dtype partials = dtype_key(contract_of(request), "partials");
      const auto failure = [&](Rounding rounding, int64_t splits) {
        const GemmKernel kernel{
            .unit = exact_stand_in(), .partials = partials, .rounding = rounding, .splits = splits};
        return first_failure(request, [&](const Case& made) { return filled_by(kernel, made); });
      };
      for (const int64_t splits : {1, 3}) {
        SCOPED_TRACE(flags_of(request));
        EXPECT_EQ(failure(Rounding::nearest_even, splits).status == Status::fail, truncates);
        EXPECT_EQ(failure(Rounding::toward_zero, splits).status == Status::fail, !truncates);
      }
      const auto in_bf16 = [](const Tensor& scales, int64_t i) {
        return round_to(Dtype::bf16, scales.value(i));
      };
      EXPECT_EQ(misreading(request, "a_scale", in_bf16).method, Method::exact) << flags_of(request);
    }
  }
}

// Each of these lets a right kernel round twice, so no one output can be demanded.
TEST(NarrowPartials, AreExactForLoneProductsAlone) {
  const Keys keys{{"partials", "bf16"}, {"bias", "true"}};
  const Case made = case_of_kind(request_for("a8w8", "gfx950", {"6x24x96"}, keys), "multiples-a");
  const auto method_with = [&](const std::string& name, double value, int64_t count) {
    Case changed = made;
    Tensor& tensor = changed.tensors[name] = clone(made.tensors.at(name));
    for (int64_t i = 0; i < count; ++i) tensor.set_value(i, value);
    return verify(reference(changed)).method;
  };
  EXPECT_EQ(method_with("b_scale", 2, 1), Method::exact);
  EXPECT_NE(method_with("b_scale", 3, 1), Method::exact);
  EXPECT_NE(method_with("bias", 1, 1), Method::exact);
  Case twice = made;
  Tensor& b = twice.tensors["b"] = Tensor(made.tensors.at("b").dtype(), {24, 96});
  for (const int64_t k : {0, 95}) b.set_value(k, 1);
  EXPECT_NE(verify(reference(twice)).method, Method::exact);
}

TEST(NarrowPartials, EachOfTheirMutantsIsCaughtAndNeverMisnamed) {
  std::vector<Mutant> mutants = mutants_of(find_operation("blockscale"));
  std::erase_if(mutants, [](const Mutant& mutant) {
    return !mutant.kernel.request.keys.contains("partials") || !mutant.not_caught.empty();
  });
  const std::vector<MutantScore> scores = score(mutants, 1);
  for (size_t i = 0; i < mutants.size(); ++i) {
    EXPECT_TRUE(scores[i].caught) << mutants[i].id;
    EXPECT_THAT(scores[i].wrong_confirmations, ::testing::IsEmpty()) << mutants[i].id;
  }
}

TEST(OutRounding, ALateBiasMayBeRoundedEitherWayButNotBoth) {
  const Keys keys{kTruncating, {"bias", "true"}, {"bias_add", "after-round"}};
  const Case made = case_of_kind(request_for("a8w8", "gfx950", {"12x40x288"}, keys), "integers");
  Case nearest = filled_by({exact_stand_in()}, made);
  const Case twice = filled_by({.unit = exact_stand_in(), .rounds_alike = true}, made);
  EXPECT_EQ(verify(nearest).status, Status::pass);
  EXPECT_EQ(verify(twice).status, Status::pass);
  Tensor& mixed = nearest.tensors.at("out");
  for (int64_t i = 0; i < mixed.size(); i += 2) mixed.set_code(i, twice.tensors.at("out").code(i));
  EXPECT_EQ(verify(nearest).status, Status::fail);
}

// In f32, 7 times a seventh is 1, so a kernel that dequantizes `a` first gives whole numbers. One
// that scales its sums gives their neighbours, which bf16 slices would round to the same.
TEST(IllegalSchedules, AreNotBlamedForAnOutputThatIsExactButForF32Rounding) {
  const Keys keys{{"out_dtype", "f32"}};
  Case filled = with_blank_outputs(
      case_of_kind(request_for("a8w8", "cpu", {"8x256x100"}, keys), "positions"));
  Tensor& b = filled.tensors.at("b");
  for (int64_t i = 0; i < b.size(); ++i) b.set_value(i, std::copysign(1, b.value(i)));
  for (const auto& [name, value] : {std::pair("a", 7.0), {"a_scale", 1.0 / 7}, {"b_scale", 1.0}}) {
    Tensor& tensor = filled.tensors.at(name);
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, value);
  }
  Tensor& out = filled.tensors.at("out");
  for (int64_t i = 0; i < out.size(); ++i) {
    const std::vector<double> signs = values_in(b, i % 256);
    out.set_value(i, std::accumulate(signs.begin(), signs.end(), 0.0));
  }
  const Verdict verdict = verify(filled);
  EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
}

struct Setting {
  const char *kernel, *arch;
  Keys keys;
};

std::vector<Setting> settings() {
  return {
      {"blockscale", "gfx950", {kTruncating}},
      {"blockscale", "gfx942", {kTruncating, {"partials", "bf16"}}},
      {"blockscale", "sm_90", {{"partials", "bf16"}, {"accumulate", "fast"}}},
      {"a8w8", "sm_90", {{"partials", "f16"}, {"out_dtype", "f16"}, {"bias", "true"}}},
      {"a8w8",
       "sm_90",
       {kTruncating, {"out_dtype", "f16"}, {"bias", "true"}, {"bias_add", "after-round"}}},
      {"blockscale", "sm_90", {{"a_block_rows", "4"}, {"a_scale_layout", "tma-aligned"}}},
      {"mxfp8", "gfx950", {{"a_block_rows", "4"}, {"a_scale_layout", "swizzle-128x4"}}},
      {"blockscale", "gfx950", {{"out_dtype", "e4m3fn"}}},
      {"mxfp8", "sm_90", {{"out_dtype", "e5m2"}, {"result_scale", "false"}, {"saturate", "false"}}},
      {"a8w8",
       "sm_90",
       {{"out_dtype", "e4m3fn"},
        {"result_scaling", "divide"},
        {"saturate", "false"},
        {"bias", "true"}}},
      {"a16w16", "gfx942", {{"out_dtype", "e4m3fnuz"}, kTruncating, {"batched", "true"}}}};
}

TEST(GemmKeys, RightKernelsPassAndSoDoesTheBuiltInOne) {
  Random random(0);
  for (const auto& [kernel, arch, keys] : settings()) {
    const Request request = request_for(kernel, arch, {"10x12x160"}, keys);
    Subject built_in = Subject::backend("emulated", arch);
    for (const auto& planned : plan(request)) {
      Case made = planned.make();
      Case filled = with_blank_outputs(made);
      random_right_gemm(filled, Random(random.bits())).run(filled);
      for (const Verdict& verdict : {verify(filled), verify(reference(made)), built_in.run(made)}) {
        EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
      }
    }
  }
}

TEST(GemmKeys, LargeCasesAreExactAndShowOneWrongElement) {
  for (const Keys& keys :
       {Keys{{"a_block_rows", "128"}}, {{"out_dtype", "e4m3fn"}}, {kTruncating}}) {
    const Request request = request_for("blockscale", "sm_90", {"1100x1100x1024"}, keys);
    Case filled = reference(case_of_kind(request, "positions"));
    EXPECT_EQ(verify(filled).method, Method::exact);
    Tensor& out = filled.tensors.at("out");
    out.set_code(out.size() - 1, out.code(out.size() - 1) ^ 1);
    EXPECT_EQ(gemm_operation_of(filled).judge(filled).wrong, 1);
  }
}

TEST(Fp8Output, AnOverflowToNanIsLegalOnlyWithoutSaturationAndNearTheEnd) {
  const Keys keys{{"out_dtype", "e4m3fn"}, {"saturate", "false"}};
  Case made = case_of_kind(request_for("a8w8", "gfx950", {"24x40x256"}, keys), "realistic");
  Tensor& scale = made.tensors.at("result_scale");
  scale.set_value(0, 8 * scale.value(0));
  const Case filled =
      filled_by({{"unknown", OneWindow{16, 14, 14, -133}, Evidence::assumed}}, made);
  EXPECT_EQ(verify(filled).status, Status::pass);
  EXPECT_EQ(verify(with_keys(filled, {{"saturate", "true"}})).status, Status::fail);
  Tensor out = filled.tensors.at("out");
  int64_t small = 0;
  while (!(std::abs(out.value(small)) < 64)) ++small;
  out.set_value(small, NAN);
  EXPECT_EQ(verify(filled).status, Status::fail);
}

TEST(GemmKeys, AFileGivesThem) {
  const auto inferred = [](const char* kernel, const char* shape, const Keys& keys) {
    Case made = reference(case_of_kind(request_for(kernel, "sm_90", {shape}, keys), "realistic"));
    made.keys.clear();
    EXPECT_EQ(verify(made).status, Status::pass);
    return with_complete_contract(made).keys;
  };
  for (const Keys& keys : {Keys{{"a_block_rows", "128"}},
                           {{"a_block_rows", "128"}, {"block", "1x128"}},
                           {{"a_block_rows", "64"}},
                           {{"out_dtype", "e5m2"}, {"result_scale", "true"}}}) {
    EXPECT_THAT(inferred("blockscale", "130x8x256", keys), IsSupersetOf(keys));
  }
  EXPECT_EQ(inferred("mxfp8", "40x8x64", {{"a_block_rows", "32"}}).at("a_block_rows"), "32");
  EXPECT_FALSE(
      inferred("blockscale", "1x8x256", {{"a_block_rows", "128"}}).contains("a_block_rows"));
  EXPECT_FALSE(inferred("a8w8", "4x8x64", {{"out_dtype", "e4m3fn"}, {"result_scale", "false"}})
                   .contains("result_scale"));
}

TEST(GemmKeys, ACropKeepsBlocksOfRowsWhole) {
  const Request request =
      request_for("blockscale", "sm_90", {"40x8x256"}, {{"a_block_rows", "16"}});
  const Case whole = reference(case_of_kind(request, "realistic"));
  const Operation& operation = find_operation("blockscale");
  EXPECT_FALSE(operation.crop(whole, {"M", 8, 32}).has_value());
  Case part = operation.crop(whole, {"M", 16, 20}).value_or(Case{});
  part.tensors["out"] = part_of(whole.tensors.at("out"), 0, 16, 20);
  EXPECT_EQ(verify(part).status, Status::pass);
}

TEST(GemmKeys, SenselessOnesAreRefused) {
  const std::vector<std::pair<Keys, std::string>> refused{
      {{{"result_scale", "true"}}, "needs an FP8 output"},
      {{{"saturate", "true"}}, "needs an FP8 output"},
      {{{"out_dtype", "e5m2"}, {"bias_add", "after-round"}}, "needs bias_add=f32"},
      {{{"out_dtype", "e5m2"}, {"result_scale", "false"}, {"result_scaling", "divide"}},
       "needs the input"},
      {{{"a_block_rows", "1.5"}}, "whole number"}};
  for (const auto& entry : refused) {
    EXPECT_THAT([&] { contract_of(request_for("blockscale", "sm_90", {}, entry.first)); },
                ThrowsMessage<Error>(HasSubstr(entry.second)));
  }
  Case made =
      case_of_kind(request_for("a8w8", "sm_90", {"4x8x64"}, {{"out_dtype", "e5m2"}}), "realistic");
  made.tensors.at("result_scale").set_value(0, 0);
  EXPECT_THAT([&] { reference(made); }, ThrowsMessage<Error>(HasSubstr("must be a positive")));
}

Tensor transposed(const Tensor& square) {
  Shape strides = square.strides();
  std::swap(strides.back(), strides.end()[-2]);
  return square.view(square.dtype(), square.shape(), 0, strides).contiguous();
}

TEST(Transposed, SquareTensorsOfARightDumpAreNamed) {
  const Keys dequantizing{{"dequantize", "bf16"}, {"b_scale_per", "channel"}};
  const std::vector<std::tuple<const char*, const char*, Keys, Names>> dumps{
      {"blockscale", "8x256x256", {}, {"b"}},
      {"blockscale", "8x256x256", {}, {"b", "b_scale"}},
      {"blockscale", "8x256x256", {}, {"b_scale"}},
      {"blockscale", "4x40x512", {}, {"a_scale"}},
      {"mxfp8", "8x128x128", {}, {"b", "b_scale"}},
      {"a8w8", "8x64x64", {}, {"b"}},
      {"a8w8", "64x8x64", {}, {"a"}},
      {"a8w8", "8x64x64", {{"out_dtype", "e4m3fn"}}, {"b"}},
      {"a16w16", "2x8x64x64", {}, {"b"}},
      {"bmm", "2x8x64x64", {}, {"b"}},
      {"bmm", "2x8x64x64", dequantizing, {"b"}},
      {"linear", "8x64x64", {}, {"b"}},
      {"linear", "8x64x64", {{"quant", "none"}}, {"b"}}};
  for (const char* arch : {"sm_90", "cpu"}) {
    for (const auto& [kernel, shape, keys, names] : dumps) {
      Case dump = reference(case_of_kind(request_for(kernel, arch, {shape}, keys), "realistic"));
      for (const std::string& name : names) dump.tensors[name] = transposed(dump.tensors[name]);
      EXPECT_THAT(text_of(verify(dump)), HasSubstr("transposed")) << kernel << ' ' << names.back();
    }
  }
}

}  // namespace
}  // namespace fp8check::testing::gemm_keys_test
