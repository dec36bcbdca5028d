// The judges and probes of the quantizers and of convert.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "ops/quant/faults.h"
#include "support/property.h"
#include "tools/subjects.h"

namespace fp8check::testing::quant_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsSubsetOf;

Names quantizers() {
  return {"quant-group", "quant-token", "quant-tensor", "quant-block", "quant-mx"};
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// A cast with at most one fault. It shares only `encode` with the code under test.
uint32_t cast(const std::string& fault, Dtype out, double x, double limit) {
  if (fault == "double-round/f16") x = round_to(Dtype::f16, x);
  if (fault == "double-round/bf16") x = round_to(Dtype::bf16, x);
  if (fault == "flush-subnormal" && std::abs(x) < pow2(format_of(out).min_exponent())) x *= 0;
  if (fault != "no-saturate") x = std::clamp(x, -limit, limit);
  const Rounding rounding = fault == "ties-away"    ? Rounding::nearest_away
                            : fault == "truncation" ? Rounding::toward_zero
                                                    : Rounding::nearest_even;
  const uint32_t code = encode(fault == "fn-fnuz-swap" ? Dtype::e4m3fnuz : out, x, rounding,
                               fault == "fn-fnuz-swap" ? Overflow::saturate : Overflow::ieee);
  return fault == "fnuz-negative-zero" && code == 0 && std::signbit(x) ? 0x80 : code;
}

// vLLM's group quantizer at any granularity, or for quant-mx an OCP or rceil one, with a fault.
class FaultyQuantizer {
 public:
  FaultyQuantizer(std::string fault, Case& filled)
      : fault_(std::move(fault)), filled_(filled), contract_(filled), x_(filled.tensors.at("x")) {
    const Blocks blocks = contract_.blocks(x_.shape());
    std::vector<float> amaxes(blocks.count());
    for (int64_t i = 0; i < x_.size(); ++i) {
      const int64_t lane = i % blocks.columns % blocks.width;
      float& amax = amaxes[blocks.block_of(i)];
      const float size = std::abs(input(i));
      if (fault_ == "amax-wrong-set/lane" && lane == 29) continue;
      if (fault_ == "amax-wrong-set/last" && i == x_.size() - 1) continue;
      if (size > amax || (fault_ == "amax-wrong-set/nan" && lane == 29 && std::isnan(size)))
        amax = size;
    }
    for (int64_t i = 0; i < x_.size(); ++i) cast_one(i, amaxes[blocks.block_of(i)]);
    if (contract_.is_static) return;
    Tensor& scales = filled.tensors.at("out_scale");
    for (int64_t i = 0; i < blocks.count(); ++i) {
      const int64_t to =
          fault_ == "scale-layout" ? i % blocks.across * blocks.down + i / blocks.across : i;
      const float s = scale(amaxes[i]);
      scales.set_value(to, fault_ == "scale-rounded-late" ? pow2(exponent_of(s)) : s);
    }
  }

 private:
  [[nodiscard]] float input(int64_t i) const { return static_cast<float>(x_.value(i)); }
  [[nodiscard]] float top() const {
    return contract_.out == Dtype::e4m3fnuz ? 224 : static_cast<float>(largest(contract_.out));
  }

  [[nodiscard]] float scale(float amax) const {
    if (contract_.is_static) return static_cast<float>(filled_.tensors.at("scale").value(0));
    if (contract_.powers_only) {
      if (fault_ == "e8m0-exponent-off/bf16")
        amax = static_cast<float>(round_to(Dtype::bf16, amax));
      const double exponent =
          contract_.usual == "mx-floor"   ? std::floor(std::log2(double{amax})) - 8
          : fault_ == "e8m0-exponent-off" ? std::ceil(std::log2(amax / 448))
                                          : std::ceil(std::log2(double{amax / 448}));
      return static_cast<float>(std::exp2(std::clamp(exponent, -127.0, 127.0)));
    }
    if (fault_ == "unguarded-amax") return amax / top();
    if (fault_ == "unguarded-amax/zero") return (amax == 0 ? 1e-10F : amax) / top();
    if (fault_ == "floor-wrong") return std::max(amax / top(), 1e-10F);
    return std::max(amax, 1e-10F) / top();
  }

  void cast_one(int64_t i, float amax) {
    const float y = fault_ == "reciprocal-multiply" ? input(i) * (top() / std::max(amax, 1e-10F))
                    : fault_ == "reciprocal-multiply/scale" ? input(i) * (1 / scale(amax))
                                                            : input(i) / scale(amax);
    filled_.tensors.at("out").set_code(
        i, cast(fault_, contract_.out, std::isnan(y) ? -top() : y, top()));
  }

  std::string fault_;
  Case& filled_;
  QuantContract contract_;
  const Tensor& x_;
};

struct Outcome {
  bool failed = false;
  Names diagnosis;
};

// Stops at the first failure that names `kind`.
Outcome outcome_of(const Request& request, const std::string& kind,
                   const std::function<void(Case&)>& kernel) {
  Outcome outcome;
  for (const PlannedCase& planned : plan(request)) {
    Case filled = with_blank_outputs(planned.make());
    kernel(filled);
    const Verdict verdict = verify(filled);
    outcome.failed = outcome.failed || verdict.status == Status::fail;
    outcome.diagnosis = verdict.diagnosis;
    if (std::ranges::count(verdict.diagnosis, kind) > 0) break;
  }
  return outcome;
}

// A fault is a kind, and after a slash a variant of it. The right kernel, "", must pass.
void expect_named(const Request& request, const Names& faults,
                  const std::function<void(const std::string&, Case&)>& kernel) {
  for (const std::string& fault : faults) {
    SCOPED_TRACE(fmt::format("{} [{}] {} {}", request.kernel, fmt::join(request.shapes, ""),
                             ::testing::PrintToString(request.keys), fault));
    const std::string kind = fault.substr(0, fault.find('/'));
    const Outcome outcome = outcome_of(request, kind, [&](Case& filled) { kernel(fault, filled); });
    EXPECT_EQ(outcome.failed, !fault.empty());
    if (!fault.empty()) {
      EXPECT_THAT(outcome.diagnosis, Contains(kind));
    }
  }
}

void expect_named(const std::string& kernel, const Names& shapes, const Keys& keys,
                  const Names& faults) {
  expect_named(
      request_for(kernel, "cpu", shapes, keys), faults,
      [](const std::string& fault, Case& filled) { (void)FaultyQuantizer(fault, filled); });
}

Names cast_faults() {
  return {"ties-away", "truncation", "double-round/f16", "double-round/bf16", "flush-subnormal"};
}

TEST(QuantProbes, CatchAndNameCastFaultsEvenUnderAnApproximateRecipe) {
  for (const char* in : {"bf16", "f16", "f32"}) {
    for (const char* out : {"e4m3fn", "e5m2", "e4m3fnuz"}) {
      const Keys keys{{"recipe", "sglang-triton-column"}, {"x_dtype", in}, {"out_dtype", out}};
      expect_named("quant-tensor", {"4x300"}, keys, cast_faults());
    }
  }
  const Keys keys{{"recipe", "sglang-triton-column"}};
  expect_named("quant-token", {}, keys, cast_faults());
  expect_named("quant-block", {"32x64"}, {{"recipe", "vllm-cuda"}, {"group", "32"}}, cast_faults());
  expect_named("quant-group", {}, {}, cast_faults());
  expect_named("quant-tensor", {}, keys, {"", "amax-wrong-set/last", "unguarded-amax/zero"});
  expect_named("quant-tensor", {}, {{"recipe", "sglang-triton-column"}, {"static", "true"}},
               {"", "no-saturate", "ties-away", "double-round/f16"});
}

TEST(QuantProbes, CatchAndNameScaleFaultsAtAnyShape) {
  for (const Names& shapes : {Names{}, Names{"3x256"}}) {
    expect_named("quant-group", shapes, {{"recipe", "vllm-cuda"}, {"cast_by", "divide"}},
                 {"", "unguarded-amax", "unguarded-amax/zero", "floor-wrong", "reciprocal-multiply",
                  "reciprocal-multiply/scale", "amax-wrong-set/lane", "amax-wrong-set/nan",
                  "scale-rounded-late", "scale-layout", "fn-fnuz-swap"});
  }
  expect_named("quant-group", {}, {{"recipe", "vllm-cuda"}, {"out_dtype", "e4m3fnuz"}},
               {"fnuz-negative-zero"});
  expect_named("quant-mx", {}, {{"recipe", "mx-floor"}, {"x_dtype", "f32"}},
               {"", "e8m0-exponent-off/bf16", "no-saturate", "amax-wrong-set/lane"});
  expect_named("quant-mx", {}, {{"recipe", "mx-rceil"}, {"x_dtype", "f32"}},
               {"", "e8m0-exponent-off"});
}

// Random data of many magnitudes tells recipes apart too, given enough of it.
TEST(QuantProbes, OneCaseSeparatesRecipesAsWellAsMuchRandomData) {
  for (const char* kernel : {"quant-group", "quant-mx"}) {
    const Request request = request_for(kernel, "gfx942", {}, {{"group", "32"}});
    const Case probe = case_of_kind(request, "recipes");
    Case noise = probe;
    Tensor& x = noise.tensors["x"] = Tensor(Dtype::bf16, {1024, 32});
    Random random(1);
    for (int64_t i = 0; i < x.size(); ++i)
      x.set_value(i, random.normal() * pow2(static_cast<int>(i / 32 % 160) - 135));
    for (const Quantizer& quantizer : QuantContract(probe).all()) {
      const auto fits = [&](Case made) {
        made.keys["recipe"] = quantizer.recipe().name;
        made = reference(made);
        made.keys.erase("recipe");
        const QuantContract open(made);
        return names_of(fitting(QuantOutputs(open, made), open.all()));
      };
      EXPECT_THAT(fits(probe), Contains(quantizer.recipe().name));
      EXPECT_THAT(fits(probe), IsSubsetOf(fits(noise))) << quantizer.recipe().name;
    }
  }
}

// The runner keeps its own table of recipes. Its padding is compared where a layout defines it.
TEST(QuantRunner, HasTheReferencesBitsForEveryRecipe) {
  for (const std::string& recipe : recipe_names()) {
    for_all(4, [&]() -> std::string {
      Request request;
      std::vector<PlannedCase> cases;
      for (int attempt = 0; cases.empty(); ++attempt) {
        request = request_for(attempt < 20 ? draw_from(quantizers()) : "quant-group", "cpu",
                              {fmt::format("{}x{}", draw(20, 40), 32 * draw(1, 5))},
                              {{"recipe", recipe},
                               {"x_dtype", draw_from({"bf16", "f16", "f32"})},
                               {"out_dtype", std::string(name_of(draw_from(fp8_dtypes())))}});
        if (request.kernel != "quant-token" && request.kernel != "quant-tensor") {
          request.keys["group"] = "32";
          request.keys["out_scale_layout"] =
              attempt < 20 ? draw_from(scale_layouts()) : "row-major";
        }
        error_of([&] { cases = plan(request); });
      }
      Subject subject = Subject::backend("emulated", "cpu");
      for (const PlannedCase& planned : {cases.front(), draw_from(cases), draw_from(cases)}) {
        Case ran = planned.make();
        const Verdict verdict = subject.run(ran);
        if (verdict.status == Status::fail) return text_of(verdict);
        const Case expected = reference(ran);
        const auto layout = request.keys.find("out_scale_layout");
        if (layout != request.keys.end() && layout->second != "swizzle-128x4") {
          find_operation(ran.kernel).reset_padding(ran);
        }
        for (const auto& [name, tensor] : expected.tensors) {
          for (int64_t i = 0; i < tensor.size(); ++i) {
            if (ulp_distance(tensor.dtype(), tensor.code(i), ran.tensors.at(name).code(i)) == 0)
              continue;
            return fmt::format("{} {}: {}[{}]", ::testing::PrintToString(ran.keys), ran.name, name,
                               i);
          }
        }
      }
      return "";
    });
  }
}

// The runner has its own table of keys too.
TEST(QuantRunner, HasTheReferencesBitsUnderStatedKeys) {
  Subject subject = Subject::backend("emulated", "cpu");
  for (int seed = 0; seed < 150; ++seed) {
    Random random(seed);
    Case made = random_quantizer_contract(seed % 2 == 0 ? "quant-token" : "quant-mx", random);
    made.arch = "cpu";
    made.keys["out_scale_layout"] = "row-major";
    if (key_is(made, "out_scale_dtype", "int32")) made.keys["out_scale_dtype"] = "e8m0";
    Tensor& x = made.tensors["x"] = Tensor(dtype_key(made, "x_dtype"), {64, 32});
    for (int64_t i = 0; i < x.size(); ++i) {
      x.set_value(i, random.normal() * pow2(static_cast<int>(i / 32) * 4 - 152));
    }
    x.set_value(40 * 32, NAN);
    x.set_value(41 * 32, -INFINITY);
    const Case expected = reference(made);
    const Verdict verdict = subject.run(made);
    EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
    for (const char* name : {"out", "out_scale"}) {
      const Tensor& right = expected.tensors.at(name);
      int64_t differing = 0;
      for (int64_t i = 0; i < right.size(); ++i) {
        differing += same_code(right.dtype(), right.code(i), made.tensors.at(name).code(i)) ? 0 : 1;
      }
      EXPECT_EQ(differing, 0) << name << ' ' << ::testing::PrintToString(made.keys);
    }
  }
}

TEST(QuantJudge, SuggestsTheFloorAndTheLargestCodeThatItFinds) {
  for (const char* kernel : {"quant-group", "silu-mul"}) {
    const bool is_fused = kernel == std::string("silu-mul");
    for (const Keys& own :
         {Keys{{"floor", "0.0001"}, {"floor_on", "scale"}}, Keys{{"fp8_max", "256"}}}) {
      Keys keys = own;
      if (is_fused) keys["quant"] = "group";
      const Request request = request_for(kernel, "cpu", {"16x256"}, keys);
      const char* const tiny = is_fused ? "range" : "magnitudes";
      Case filled = reference(case_of_kind(request, own.contains("floor") ? tiny : "realistic"));
      for (const auto& key : own) filled.keys.erase(key.first);
      EXPECT_THAT(verify(filled).suggested_keys, Contains(own)) << kernel;
    }
  }
}

// Under a scale of 1, 17 is a tie that goes to 16.
TEST(QuantJudge, TheRelativeErrorIsThatOfTheCodes) {
  const Case filled = reference(
      {"", "quant-token", "cpu", {}, {{"x", tensor_with(Dtype::f32, {1, 2}, {448, 17})}}, {}});
  EXPECT_DOUBLE_EQ(find_operation("quant-token").relative_error(filled),
                   1 / std::sqrt(448.0 * 448 + 17 * 17));
}

TEST(QuantJudge, OneWrongBitFails) {
  for (const char* name : {"quant-deepseek-s1", "quant-vllm-f32-s1", "quant-vllm-ue8m0-s1"}) {
    Case judged = capture(name);
    Random random(1);
    for (int trial = 0; trial < 40; ++trial) {
      Tensor& tensor = judged.tensors.at(trial < 32 ? "out_scale" : "out");
      const int64_t index = random.below(tensor.size());
      const uint64_t code = tensor.code(index);
      tensor.set_code(index, code ^ uint64_t{1} << trial % 32);
      EXPECT_EQ(verify(judged).status, Status::fail) << name << " bit " << trial;
      tensor.set_code(index, code);
    }
  }
}

TEST(QuantJudge, SaysWhichRecipesFit) {
  const Verdict open = verify(capture("quant-vllm-f32-s1", {{"recipe", "any"}}));
  EXPECT_EQ(open.status, Status::pass);
  EXPECT_THAT(open.recipes, Contains("vllm-triton"));
  EXPECT_THAT(open.recipes, ::testing::Not(Contains("vllm-cuda")));
  EXPECT_THAT(text_of(open), HasSubstr("Recipes that fit every passing case: "));
  const Verdict wrong = verify(capture("quant-deepseek-s1", {{"recipe", "deepgemm"}}));
  EXPECT_EQ(wrong.status, Status::fail);
  EXPECT_THAT(text_of(wrong), HasSubstr("deepseek-v3, not the declared deepgemm"));
  EXPECT_FALSE(case_of_kind(request_for("quant-group", "sm_90"), "ties").keys.contains("recipe"));
}

TEST(QuantJudge, IgnoresPaddingAndNothingElse) {
  for (const char* layout : {"tma-aligned", "packed-ue8m0", "swizzle-128x4", "aiter-shuffle"}) {
    const Keys keys{{"recipe", "mx-floor"}, {"out_scale_layout", layout}};
    Case judged =
        reference(case_of_kind(request_for("quant-mx", "cpu", {"3x96"}, keys), "realistic"));
    const Tensor& stored = judged.tensors.at("out_scale");
    Tensor bytes = stored.view(Dtype::uint8, {stored.size() * size_of(stored.dtype())});
    int judged_bytes = 0;
    for (int64_t i = 0; i < bytes.size(); ++i) {
      bytes.set_code(i, bytes.code(i) ^ 1);
      judged_bytes += verify(judged).status == Status::fail ? 1 : 0;
      bytes.set_code(i, bytes.code(i) ^ 1);
    }
    EXPECT_EQ(judged_bytes, 9) << layout;
  }
}

TEST(QuantJudge, AZeroMustKeepItsSign) {
  Case judged = reference(
      {"", "quant-token", "cpu", {}, {{"x", tensor_with(Dtype::f32, {1, 2}, {1, -1e-9})}}, {}});
  EXPECT_EQ(judged.tensors.at("out").code(1), 0x80);
  judged.tensors.at("out").set_code(1, 0);
  EXPECT_EQ(verify(judged).status, Status::fail);
}

TEST(QuantJudge, ScaleUbBoundsAmax) {
  const Case filled = reference({"",
                                 "quant-token",
                                 "cpu",
                                 {{"scale_ub", "112"}},
                                 {{"x", tensor_with(Dtype::f32, {1, 2}, {1, -900})}},
                                 {}});
  EXPECT_EQ(filled.tensors.at("out_scale").value(0), 0.25);
  EXPECT_EQ(filled.tensors.at("out").value(1), -448);
}

TEST(QuantJudge, EmptyTensorsHaveTheScalesOfZeros) {
  const std::map<std::string, Shape> counts{{"quant-tensor", {1, 1}},
                                            {"quant-token", {0, 3}},
                                            {"quant-group", {0, 0}},
                                            {"quant-block", {0, 0}},
                                            {"quant-mx", {0, 0}}};
  for (const auto& [kernel, scales] : counts) {
    for (const int empty : {0, 1}) {
      Case ran{"",
               kernel,
               "cpu",
               {},
               {{"x", Tensor(Dtype::bf16, empty == 0 ? Shape{0, 128} : Shape{3, 0})}},
               {}};
      const bool floored = kernel == "quant-token" && empty == 1;
      EXPECT_EQ(Subject::backend("emulated", "cpu").run(ran).status,
                floored ? Status::pass : Status::skipped)
          << kernel;
      EXPECT_EQ(reference(ran).tensors.at("out_scale").size(), scales[empty]) << kernel;
    }
  }
}

TEST(QuantContract, NamesTheRuleThatACombinationBreaks) {
  const auto error = [](const char* kernel, const Keys& keys, const Names& shapes = {}) {
    return error_of([&] { plan(request_for(kernel, "gfx950", shapes, keys)); });
  };
  EXPECT_THAT(error("quant-group", {{"recipe", "aiter-hip"}, {"group", "256"}}),
              HasSubstr("only group=32, 64 or 128"));
  EXPECT_THAT(error("quant-group", {{"recipe", "vllm-cuda"}}, {"4x130"}),
              HasSubstr("with group=128 needs K to be a multiple of 128, but K = 130"));
  EXPECT_THAT(error("quant-mx", {{"recipe", "vllm-cuda"}}), HasSubstr("only powers of two"));
  EXPECT_THAT(error("quant-group", {{"group", "1.5"}}), HasSubstr("whole number"));
  EXPECT_THAT(error("quant-group", {{"out_scale_dtype", "int32"}}), HasSubstr("packed-ue8m0"));
  EXPECT_THAT(error("quant-tensor", {{"recipe", "mx-floor"}, {"static", "true"}}),
              HasSubstr("no static"));
  EXPECT_THAT(error("convert", {{"with_scale", "true"}}), HasSubstr("e4m3fn to e4m3fnuz"));
  EXPECT_EQ(run_fp8check("--kernel quant-mx --arch cpu --set group=128").status, 2);
}

std::vector<uint64_t> converted(const char* arch, const Keys& keys, const Tensor& x) {
  const Case filled = reference({"", "convert", arch, keys, {{"x", x}}, {}});
  std::vector<uint64_t> codes(x.size());
  for (int64_t i = 0; i < x.size(); ++i) codes[i] = filled.tensors.at("out").code(i);
  return codes;
}

TEST(Convert, OverflowAndNanAreEachArchsOwn) {
  using Codes = std::vector<uint64_t>;
  const Tensor x = tensor_with(Dtype::f32, {4}, {-1e6, INFINITY, NAN, -1e-9});
  const Keys saturate{{"saturate", "true"}};
  EXPECT_EQ(converted("sm_90", {}, x), (Codes{0xFE, 0x7E, 0x7F, 0x80}));
  EXPECT_EQ(converted("sm_90", {{"out_dtype", "e5m2"}}, x), (Codes{0xFB, 0x7B, 0x7F, 0x80}));
  EXPECT_EQ(converted("gfx942", {}, x), (Codes{0x80, 0x80, 0x80, 0}));
  EXPECT_EQ(converted("gfx942", saturate, x), (Codes{0xFF, 0x7F, 0x80, 0}));
  EXPECT_EQ(converted("gfx1201", {}, x), (Codes{0xFF, 0x7F, 0xFF, 0x80}));
  EXPECT_EQ(converted("gfx1201", {{"out_dtype", "e5m2"}, {"saturate", "true"}}, x),
            (Codes{0xFB, 0x7C, 0xFE, 0x80}));
}

// The reference takes f32 through a table, and the judge takes it through the scalar model.
TEST(Convert, TheReferencePassesItsOwnProbes) {
  for (const Arch& arch : all_archs()) {
    for (const Dtype out : fp8_dtypes()) {
      const Keys keys{{"out_dtype", std::string(name_of(out))}};
      const Case ties = case_of_kind(request_for("convert", arch.name, {}, keys), "ties");
      EXPECT_EQ(verify(reference(ties)).status, Status::pass) << arch.name << ' ' << name_of(out);
    }
  }
}

TEST(Convert, AnEmptyTensorCountsForNothing) {
  Case empty{"", "convert", "cpu", {}, {{"x", Tensor(Dtype::f32, {0, 5})}}, {}};
  EXPECT_EQ(Subject::backend("emulated", "cpu").run(empty).status, Status::skipped);
  EXPECT_EQ(empty.tensors.at("out").shape(), (Shape{0, 5}));
}

TEST(Convert, FnuzWeightsKeepTheirValuesUnderTheDoubledScale) {
  Tensor x(Dtype::e4m3fn, {256});
  for (int code = 0; code < 256; ++code) x.set_code(code, code);
  Case filled = reference(
      {"", "convert", "gfx942", {}, {{"x", x}, {"scale", tensor_with(Dtype::f32, {1}, {3})}}, {}});
  Tensor& out = filled.tensors.at("out");
  for (int code = 0; code < 256; ++code) {
    if (std::isnan(x.value(code))) continue;
    EXPECT_EQ(out.value(code) * filled.tensors.at("out_scale").value(0), x.value(code) * 3);
  }
  out.set_code(0x80, 0x80);
  EXPECT_THAT(verify(filled).diagnosis, Contains("fnuz-negative-zero"));
}

TEST(Convert, ProbesCatchAndNameFaults) {
  const auto kernel = [](const std::string& fault, Case& filled) {
    const Tensor& x = filled.tensors.at("x");
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < x.size(); ++i) {
      const auto code = static_cast<int>(x.code(i));
      const double value =
          fault == "e8m0-end-codes" ? std::bit_cast<float>(code << 23)
          : fault == "decode-as-normal"
              ? std::ldexp((code < 128 ? 1 : -1) * (8 + code % 8), code / 8 % 16 - 10)
              : x.value(i);
      out.set_code(i, cast(fault, out.dtype(), value,
                           is_fp8(out.dtype()) ? largest(out.dtype()) : INFINITY));
    }
  };
  Names faults = cast_faults();
  faults.insert(faults.end(), {"", "no-saturate", "fn-fnuz-swap"});
  expect_named(request_for("convert", "sm_90"), faults, kernel);
  expect_named(request_for("convert", "sm_90", {"2x50"}), faults, kernel);
  expect_named(request_for("convert", "gfx942", {}, {{"saturate", "true"}}),
               {"", "fnuz-negative-zero"}, kernel);
  expect_named(request_for("convert", "cpu", {}, {{"x_dtype", "e4m3"}, {"out_dtype", "f32"}}),
               {"", "decode-as-normal"}, kernel);
  expect_named(request_for("convert", "cpu", {}, {{"x_dtype", "e8m0"}, {"out_dtype", "f32"}}),
               {"", "e8m0-end-codes"}, kernel);
}

}  // namespace
}  // namespace fp8check::testing::quant_test
