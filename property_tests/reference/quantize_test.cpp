#include "quant/quantize.h"

#include <fmt/format.h>

#include "fast/quantizer.h"
#include "reference/fast/targets.h"
#include "support/property.h"

namespace fp8check::quantize_test {
namespace {

using testing::draw;
using testing::draw_from;

Quantizer named(const char* name, Scope scope = Scope::group, Dtype out = Dtype::e4m3fn) {
  return {find_recipe(name, scope).front(), Dtype::bf16, out};
}

double quantized(const Quantizer& quantizer, float amax, float x) {
  return decode(quantizer.out(), quantizer.code(x, quantizer.scaling({amax})));
}

int scale_byte(const char* name, float amax) {
  return exponent_of(named(name).scaling({amax}).scale) + 127;
}

TEST(Quantize, TheCastFormsDiffer) {
  EXPECT_EQ(quantized(named("vllm-cuda"), 1.078125F, 0.80859375F), 320);
  EXPECT_EQ(quantized(named("deepgemm"), 1.078125F, 0.80859375F), 352);
  EXPECT_EQ(quantized(named("vllm-cuda"), 1.53125F, 0.1708984375F), 48);
  EXPECT_EQ(quantized(named("transformer-engine"), 1.53125F, 0.1708984375F), 52);
}

TEST(Quantize, TheScaleFormsDifferFor71Mantissas) {
  int differing = 0;
  for (int mantissa = 128; mantissa < 256; ++mantissa) {
    const Amax amax{static_cast<float>(mantissa)};
    differing += named("vllm-cuda").scaling(amax).scale != named("aiter-hip").scaling(amax).scale;
  }
  EXPECT_EQ(differing, 71);
}

TEST(Quantize, ZeroGroups) {
  const std::map<const char*, int> bytes{{"vllm-cuda-ue8m0", 94}, {"vllm-triton-ue8m0", 85},
                                         {"aiter-hip-ue8m0", 85}, {"deepgemm-ue8m0", 105},
                                         {"torchao-rceil", 0},    {"aiter-triton-mxfp8", 0}};
  for (const auto& [name, byte] : bytes) EXPECT_EQ(scale_byte(name, 0), byte) << name;
  EXPECT_EQ(named("vllm-cuda", Scope::token).scaling({}).scale, 1 / (448.0F * 512));
  EXPECT_EQ(named("aiter-torch").scaling({}).scale, 1);
  EXPECT_EQ(quantized(named("vllm-cuda", Scope::tensor), 0, 0), 448);
  EXPECT_TRUE(std::isnan(quantized(named("deepseek-v3"), 0, 0)));
}

TEST(Quantize, NanAndInf) {
  EXPECT_EQ(quantized(named("vllm-cuda"), 1, NAN), -448);
  EXPECT_EQ(quantized(named("vllm-cuda", Scope::token, Dtype::e4m3fnuz), 1, NAN), 224);
  EXPECT_EQ(named("vllm-cuda").scaling({448, true}).scale, 1);
  EXPECT_TRUE(std::isnan(named("deepgemm").scaling({448, true}).scale));
  EXPECT_EQ(named("transformer-engine").scaling({INFINITY}).scale, 1);
  EXPECT_EQ(scale_byte("torchao-floor", INFINITY), 247);
  EXPECT_EQ(scale_byte("torchao-rceil", INFINITY), 254);
}

TEST(Quantize, EachModeDoublesTheScaleAtItsOwnThreshold) {
  const auto above = [](float x) { return std::nextafter(x, 4.0F); };
  const std::map<const char*, float> first_doubled{{"mx-floor", 2},
                                                   {"mx-ceil", above(1)},
                                                   {"mx-even", 1.9375F},
                                                   {"mx-rceil", above(1.75F)},
                                                   {"aiter-triton-mxfp8", 1.75F}};
  for (const auto& [name, amax] : first_doubled) {
    EXPECT_EQ(scale_byte(name, std::nextafter(amax, 0.0F)), 119) << name;
    EXPECT_EQ(scale_byte(name, amax), 120) << name;
  }
  EXPECT_EQ(scale_byte("mx-rceil", above(448 * 0x1p-10F)), 127 - 9);
  EXPECT_EQ(scale_byte("torchao-rceil", above(448 * 0x1p-10F)), 127 - 10);
  EXPECT_EQ(named("torchao-rceil").legal_scalings({above(448 * 0x1p-10F)}).size(), 2);
  EXPECT_EQ(named("torchao-rceil").legal_scalings({450}).size(), 1);
}

TEST(Quantize, AnApproximateDivisionTipsOnlyNearTiesUnderInexactScales) {
  Recipe recipe = named("vllm-cuda").recipe();
  recipe.approximate = 1;
  const Quantizer approximate(recipe, Dtype::f32, Dtype::e4m3fn);
  const auto ends = [&](float amax, float x) {
    const LegalCodes legal = approximate.legal_codes(x, approximate.scaling({amax}));
    return std::pair(decode(Dtype::e4m3fn, legal.low), decode(Dtype::e4m3fn, legal.high));
  };
  EXPECT_EQ(ends(1.078125F, -0.80859375F), std::pair(-352.0, -320.0));
  EXPECT_EQ(ends(1.078125F, 0.80859375F + 0x1p-20F), std::pair(352.0, 352.0));
  EXPECT_EQ(ends(448, 336), std::pair(320.0, 320.0));
}

TEST(Quantize, TheTypicalQuantizerFillsInt8) {
  constexpr std::array<float, 4> kValues{-254, 5, 7, 0.9F};
  const Operand result =
      quantize(Tensor::copy_of(Dtype::f32, {1, 4}, kValues.data()), Dtype::int8, 9, 9);
  EXPECT_EQ(result.scales, std::vector<float>{2});
  const std::array<double, 4> expected{-127, 2, 4, 0};
  for (int i = 0; i < 4; ++i) EXPECT_EQ(result.codes.value(i), expected[i]);
}

TEST(Quantize, AModelledDivisionIsDivFullUnderAnyScale) {
  const SpecialFunctions& unit = hopper_special_functions();
  const Recipe recipe = find_recipe("vllm-triton", Scope::group).front();
  const Quantizer quantizer(with_exact_divisions(recipe, &unit).back(), Dtype::f32, Dtype::e4m3fn);
  for (const float scale : {0x1.4p-140F, 0x1.3579p-127F, 0.37F, 0x1.3579p126F}) {
    const float x = 1.7F * scale;
    EXPECT_EQ(quantizer.given(scale).apply(x), unit.div_full(x, scale)) << scale;
  }
}

TEST(Quantize, TheFastPathHasTheModelsBits) {
  fast::on_every_target([] {
    testing::for_all(300, []() -> std::string {
      const Dtype in = draw_from({Dtype::bf16, Dtype::f16, Dtype::f32});
      const Dtype out =
          draw_from({Dtype::e4m3fn, Dtype::e5m2, Dtype::e4m3fnuz, Dtype::e5m2fnuz, Dtype::int8});
      const auto scope = static_cast<Scope>(draw(0, 2));
      Recipe recipe = find_recipe(draw_from(recipe_names()), scope).back();
      if (draw(0, 1) == 1) recipe.divider = &hopper_special_functions();
      const Quantizer quantizer(recipe, in, out);
      const Blocks blocks{draw(0, 9), draw(0, 150), draw(1, 4), draw_from({32, 1, 13, 128})};
      Random random(testing::draw_seed());
      const Tensor x = fast::random_codes(random, in, blocks.rows, blocks.columns,
                                          static_cast<fast::Fill>(draw(0, fast::kFills - 1)));
      const Operand slow = quantize(x, quantizer, blocks);
      const Operand quick = fast::quantize(x, quantizer, blocks);
      for (int64_t i = 0; i < x.size(); ++i) {
        const float scale = slow.scales[blocks.block_of(i)];
        const float other = quick.scales[blocks.block_of(i)];
        if (slow.codes.code(i) != quick.codes.code(i) || (scale != other && !std::isnan(scale))) {
          return fmt::format("{} differs at {}", quantizer.recipe().name, i);
        }
      }
      return "";
    });
  });
}

}  // namespace
}  // namespace fp8check::quantize_test
