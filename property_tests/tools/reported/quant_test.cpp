// Public reports of faults in casts, quantizers and norms. Each kernel is written out here, with
// and without its fault, and shares nothing with the self-test's mutants.
#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "numerics/format_traits.h"
#include "tools/subjects.h"

namespace fp8check::testing::quant_test {
namespace {

using enum Dtype;
using Kernel = std::function<void(Case&)>;

// Expects that the probes pass the mended kernel, and fail the reported one with `kind` first.
void expect_named(const Request& request, const std::string& kind, const Kernel& mended,
                  const Kernel& reported) {
  Report report;
  for (const PlannedCase& planned : plan(request)) {
    const Case made = planned.make();
    const auto verdict_of = [&](const Kernel& kernel) {
      Case filled = with_blank_outputs(made);
      kernel(filled);
      return verify(filled);
    };
    const Verdict right = verdict_of(mended);
    ASSERT_EQ(right.status, Status::pass) << text_of(right);
    report.cases.push_back(verdict_of(reported));
  }
  const Names kinds = likeliest_faults(report);
  ASSERT_THAT(kinds, ::testing::Contains(kind));
  EXPECT_EQ(kinds.front(), kind);
}

float rounded(Dtype dtype, float x) { return static_cast<float>(round_to(dtype, x)); }
float from_bits(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
uint32_t saturated(Dtype dtype, double x, Rounding rounding = Rounding::nearest_even) {
  return encode(dtype, x, rounding, Overflow::saturate);
}

// A cast from each input's code to the output's.
using Cast = std::function<uint32_t(uint64_t)>;

void expect_cast(Dtype from, Dtype to, const std::string& kind, const Cast& reported) {
  const auto kernel = [](const Cast& cast) {
    return [cast](Case& filled) {
      const Tensor& x = filled.tensors.at("x");
      for (int64_t i = 0; i < x.size(); ++i) filled.tensors.at("out").set_code(i, cast(x.code(i)));
    };
  };
  const Keys keys{{"x_dtype", std::string(name_of(from))},
                  {"out_dtype", std::string(name_of(to))},
                  {"saturate", "true"}};
  expect_named(request_for("convert", "cpu", {"64x257"}, keys), kind,
               kernel([=](uint64_t code) { return saturated(to, decode(from, code)); }),
               kernel(reported));
}

float amax_without_nan(std::span<const float> group) {
  float amax = 0;
  for (const float x : group) amax = std::fmax(amax, std::abs(x));
  return amax;
}

float amax_with_nan(std::span<const float> group) {
  const bool nan = std::ranges::any_of(group, [](float x) { return std::isnan(x); });
  return nan ? NAN : amax_without_nan(group);
}

// vLLM's CUDA group quantizer, until a step is replaced.
struct Quantize {
  int64_t group = 128;
  std::function<float(std::span<const float>)> amax = amax_without_nan;
  std::function<float(float)> scale = [](float a) { return std::max(a, 1e-10F) / 448; };
  std::function<float(float x, float scale, float amax)> scaled = [](float x, float s, float) {
    return x / s;
  };
  std::function<uint32_t(float)> cast = [](float y) {
    return saturated(e4m3fn, std::fmax(y, -448));
  };
  int64_t overrun = 0;  // elements after each group that its amax takes in
  std::function<void(Tensor&, const std::vector<float>&, int64_t across)> store =
      [](Tensor& stored, const std::vector<float>& scales, int64_t) {
        for (int64_t i = 0; i < stored.size(); ++i) stored.set_value(i, scales[i]);
      };

  void operator()(Case& filled) const {
    const Tensor& input = filled.tensors.at("x");
    std::vector<float> x(input.size() + overrun);
    for (int64_t i = 0; i < input.size(); ++i) x[i] = static_cast<float>(input.value(i));
    std::vector<float> scales;
    for (int64_t first = 0; first < input.size(); first += group) {
      const float a = amax(std::span(x).subspan(first, group + overrun));
      const float s = scales.emplace_back(scale(a));
      for (int64_t i = first; i < first + group; ++i) {
        filled.tensors.at("out").set_code(i, cast(scaled(x[i], s, a)));
      }
    }
    store(filled.tensors.at("out_scale"), scales, input.shape()[1] / group);
  }
};

template <class Step, class Other>
Quantize with(Quantize kernel, Step Quantize::*step, Other other) {
  kernel.*step = other;
  return kernel;
}

Request groups_under(const std::string& recipe, Keys keys = {}) {
  keys["recipe"] = recipe;
  return request_for("quant-group", "sm_90", {"8x512"}, keys);
}

uint32_t keeping_nan(float y) { return saturated(e4m3fn, y); }

// The least power of two that is not under `x`, within the range of e8m0.
float power_above(float x) {
  if (std::isnan(x)) return x;
  return static_cast<float>(std::exp2(std::clamp(std::ceil(std::log2(double{x})), -127.0, 127.0)));
}

// triton-lang/triton#5925
TEST(Reported, Row01_TiesGoUpward) {
  const auto cast = [](uint64_t code) {
    return saturated(e5m2, decode(f16, code), Rounding::nearest_away);
  };
  EXPECT_EQ(decode(e5m2, cast(nearest_code(f16, 9))), 10);
  expect_cast(f16, e5m2, "ties-away", cast);
}

// triton-lang/triton#11753
TEST(Reported, Row02_ACastPassesThroughF16) {
  const auto cast = [](uint64_t code) { return saturated(e4m3fn, rounded(f16, from_bits(code))); };
  EXPECT_EQ(decode(e4m3fn, cast(nearest_code(f32, 1.0625001))), 1);
  expect_cast(f32, e4m3fn, "double-round", cast);
}

// triton-lang/triton#7382
TEST(Reported, Row03_SubnormalsPassThroughF16) {
  expect_cast(f32, e4m3fn, "double-round", [](uint64_t code) {
    const float x = from_bits(code);
    return saturated(e4m3fn, std::abs(x) < 0x1p-6F ? rounded(f16, x) : x);
  });
}

// tile-ai/tilelang#2702
TEST(Reported, Row04_EveryCodeDecodesAsANormalNumber) {
  const auto cast = [](uint64_t code) {
    return static_cast<uint32_t>((code & 0x80) << 24 | (((code & 0x7F) << 20) + (120 << 23)));
  };
  EXPECT_EQ(from_bits(cast(0x00)), 0x1p-7F);
  EXPECT_EQ(from_bits(cast(0x7F)), 480);
  expect_cast(e4m3fn, f32, "decode-as-normal", cast);
}

// sgl-project/sglang#28455
TEST(Reported, Row05_NegativeUnderflowBecomesTheFnuzNan) {
  expect_cast(f32, e4m3fnuz, "fnuz-negative-zero", [](uint64_t code) {
    return saturated(e4m3fnuz, std::abs(from_bits(code))) |
           static_cast<uint32_t>(code >> 24 & 0x80);
  });
}

// vllm-project/vllm#45720
TEST(Reported, Row06_FnuzBytesAreViewedAsE4m3fn) {
  expect_cast(e4m3fnuz, bf16, "fn-fnuz-swap",
              [](uint64_t code) { return nearest_code(bf16, decode(e4m3fn, code)); });
}

// huggingface/transformers#42775
TEST(Reported, Row07_NoClampUnderAStaticScale) {
  const auto kernel = [](Overflow overflow) {
    return [overflow](Case& filled) {
      const Tensor& x = filled.tensors.at("x");
      const auto scale = static_cast<float>(filled.tensors.at("scale").value(0));
      for (int64_t i = 0; i < x.size(); ++i) {
        const float y = static_cast<float>(x.value(i)) / scale;
        filled.tensors.at("out").set_code(i, encode(e4m3fn, y, Rounding::nearest_even, overflow));
      }
    };
  };
  expect_named(
      request_for("quant-tensor", "cpu", {"4x256"}, {{"recipe", "fms-linear"}, {"static", "true"}}),
      "no-saturate", kernel(Overflow::saturate), kernel(Overflow::ieee));
}

// ROCm/aiter#4288, which has two faults
TEST(Reported, Row08_AScaleOfZeroIsInvertedAndMaskedLanesCount) {
  const Request request =
      request_for("quant-token", "gfx950", {"16x13"}, {{"recipe", "aiter-triton-fused"}});
  const Quantize mended{.group = 13,
                        .scaled = [](float x, float s, float) { return x * (1 / s); },
                        .cast = keeping_nan};
  expect_named(request, "unguarded-amax", mended,
               with(mended, &Quantize::scale, [](float a) { return a / 448; }));
  expect_named(request, "amax-wrong-set", mended, with(mended, &Quantize::overrun, 3));
}

// flashinfer-ai/flashinfer#5024
TEST(Reported, Row09_TheMultiplierOverflowsForATinyAmax) {
  const auto kernel = [](float most) {
    const auto multiplier = [most](float a) {
      return a > 0 && std::isfinite(a) ? std::min(448 / a, most) : 1;
    };
    return Quantize{.scale = [=](float a) { return 1 / multiplier(a); },
                    .scaled = [=](float x, float, float a) { return x * multiplier(a); },
                    .cast = keeping_nan};
  };
  expect_named(groups_under("transformer-engine"), "unguarded-amax",
               kernel(static_cast<float>(largest(bf16))), kernel(INFINITY));
}

// vllm-project/vllm#53346
TEST(Reported, Row10_TheFloorIsOnAmaxAndNotOnTheScale) {
  const auto power = [](float s) { return std::isinf(s) ? s : power_above(s); };
  const Quantize cuda{.scale = [=](float a) { return power(std::max(a / 448, 1e-10F)); }};
  const Quantize triton{.scale = [=](float a) { return power(std::max(a, 1e-10F) / 448); }};
  EXPECT_EQ(cuda.scale(0), 0x1p-33F);
  EXPECT_EQ(triton.scale(0), 0x1p-42F);
  expect_named(groups_under("vllm-cuda-ue8m0"), "floor-wrong", cuda, triton);
}

// meta-pytorch/MSLK#224
TEST(Reported, Row11_ItMultipliesWhereItsTwinDivides) {
  const Quantize reported{
      .scaled = [](float x, float, float a) { return x * (448 / std::max(a, 1e-10F)); }};
  EXPECT_EQ(decode(e4m3fn, reported.cast(reported.scaled(0.1708984375F, 0, 1.53125F))), 52);
  expect_named(groups_under("vllm-cuda"), "reciprocal-multiply", Quantize{}, reported);
}

// NVIDIA/TensorRT-LLM#14464
TEST(Reported, Row12_FusionDropsARounding) {
  const auto kernel = [](Dtype between) {
    return [between](Case& filled) {
      const Tensor& x = filled.tensors.at("x");
      const int64_t length = x.shape()[1];
      const auto scale = static_cast<float>(filled.tensors.at("scale").value(0));
      for (int64_t first = 0; first < x.size(); first += length) {
        double sum = 0;
        for (int64_t i = first; i < first + length; ++i) sum += x.value(i) * x.value(i);
        const double root = std::sqrt(sum / static_cast<double>(length) + 1e-6);
        for (int64_t k = 0; k < length; ++k) {
          const double y = x.value(first + k) / root * filled.tensors.at("weight").value(k);
          filled.tensors.at("out").set_code(
              first + k, keeping_nan(rounded(between, static_cast<float>(y)) / scale));
        }
      }
    };
  };
  const Keys keys{{"recipe", "fms-linear"}, {"quant", "static"}, {"rounds", "last"}};
  expect_named(request_for("rmsnorm", "sm_90", {"16x512"}, keys), "skip-intermediate-round",
               kernel(bf16), kernel(f32));
}

// NVIDIA/TransformerEngine#3262
TEST(Reported, Row14_E8m0IsShiftedIntoAnExponent) {
  expect_cast(e8m0, f32, "e8m0-end-codes",
              [](uint64_t code) { return static_cast<uint32_t>(code << 23); });
}

// torchao's floor mode.
Quantize floor_mode(Dtype amax_as) {
  return {.group = 32,
          .amax = amax_with_nan,
          .scale =
              [amax_as](float a) {
                const float exponent = std::min(std::logb(rounded(amax_as, a)), 128.0F);
                return std::exp2(std::max(exponent - 8, -127.0F));
              },
          .scaled = [](float x, float s, float) { return x / std::max(s, 0x1p-126F); },
          .cast = keeping_nan};
}

Request mx_under(const std::string& recipe) {
  return request_for("quant-mx", "sm_100", {"32x256"}, {{"recipe", recipe}, {"x_dtype", "f32"}});
}

// NVIDIA/TransformerEngine#3550
TEST(Reported, Row15_TheMaxDropsNan) {
  expect_named(mx_under("torchao-floor"), "amax-wrong-set", floor_mode(f32),
               with(floor_mode(f32), &Quantize::amax, amax_without_nan));
}

// pytorch/ao#4725
TEST(Reported, Row16_AmaxIsRoundedBeforeItsExponentIsTaken) {
  EXPECT_EQ(floor_mode(bf16).scale(2 - 0x1p-10F), 2 * floor_mode(f32).scale(2 - 0x1p-10F));
  expect_named(mx_under("torchao-floor"), "e8m0-exponent-off", floor_mode(f32), floor_mode(bf16));
}

// sgl-project/sglang#29956. The report does not say which step errs; here it is the log2.
TEST(Reported, Row17_TheScaleGoesThroughAFloatLog2) {
  const Quantize mended{.group = 32, .scale = [](float a) { return power_above(a / 448); }};
  expect_named(mx_under("mx-rceil"), "e8m0-exponent-off", mended,
               with(mended, &Quantize::scale,
                    [](float a) { return power_above(std::exp2(std::ceil(std::log2(a / 448)))); }));
}

// deepseek-ai/DeepGEMM#337: the packer takes its scales for powers of two.
TEST(Reported, Row18_MantissasSpillIntoTheNextByte) {
  const auto word_of = [](std::span<const float> four) {
    const auto bits = [&](size_t i) { return std::bit_cast<uint32_t>(four[i]); };
    return bits(0) >> 23 | bits(1) >> 15 | bits(2) >> 7 | bits(3) << 1;
  };
  EXPECT_EQ(word_of(std::vector(4, 0.006975F)) & 0xFFFFFF, 0xFFFFFF);
  const Quantize reported{.scale = [](float a) { return std::max(a, 1e-4F) / 448; },
                          .scaled = [](float x, float s, float) { return x / power_above(s); },
                          .cast = keeping_nan,
                          .store =
                              [=](Tensor& stored, const std::vector<float>& scales, int64_t) {
                                for (int64_t row = 0; row < stored.size(); ++row) {
                                  stored.set_code(row, word_of(std::span(scales).subspan(4 * row)));
                                }
                              }};
  expect_named(
      groups_under("deepgemm-ue8m0", {{"out_scale_layout", "packed-ue8m0"}}), "scale-pack-spill",
      with(reported, &Quantize::scale, [&](float a) { return power_above(reported.scale(a)); }),
      reported);
}

// huggingface/transformers#47030
TEST(Reported, Row19_ScalesAreRaisedAfterQuantizing) {
  const Quantize reported{.store = [](Tensor& stored, const std::vector<float>& scales, int64_t) {
    for (int64_t i = 0; i < stored.size(); ++i) stored.set_value(i, power_above(scales[i]));
  }};
  expect_named(groups_under("vllm-cuda"), "scale-rounded-late", Quantize{}, reported);
}

// ROCm/aiter#4506
TEST(Reported, Row20_ScalesAreReshapedAndNotTransposed) {
  const Quantize mended{
      .store = [](Tensor& stored, const std::vector<float>& scales, int64_t across) {
        for (int64_t i = 0; i < stored.size(); ++i) {
          stored.set_value(i % across * (stored.size() / across) + i / across, scales[i]);
        }
      }};
  expect_named(groups_under("vllm-cuda", {{"out_scale_layout", "transposed"}}), "scale-layout",
               mended, Quantize{});
}

}  // namespace
}  // namespace fp8check::testing::quant_test
