// Truncated and FP8 outputs of a GEMM, against exact arithmetic.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include "fast/outputs.h"
#include "gemm/bound.h"
#include "oracle/oracle.h"
#include "reference/gemm_cases.h"
#include "support/property.h"

namespace fp8check::testing::gemm_output_test {
namespace {

using enum Dtype;

// An FP8 output, with a result scale of this many bits that brings the first sum near its range.
void draw_fp8_output(Gemm& gemm, int bits) {
  GemmContract& contract = gemm.contract;
  contract.out = draw_from({e4m3fn, e5m2, e4m3fnuz, e5m2fnuz});
  contract.bias_after_round = false;
  contract.overflow = draw_flag() ? Overflow::saturate : Overflow::ieee;
  contract.divides = draw_flag();
  const double sum = exact_sum(gemm, 0, 0);
  const int shift = std::isnormal(sum) ? static_cast<int>(draw(-11, 9)) - exponent_of(sum) : 0;
  const double digits =
      static_cast<double>(draw(1 << (bits - 1), (1 << bits) - 1)) * pow2(1 - bits);
  gemm.result_scale =
      static_cast<float>(digits * pow2(std::clamp(contract.divides ? -shift : shift, -100, 100)));
}

TEST(GemmOutput, HasTheOraclesCodeUnderEachKey) {
  for_all(600, []() -> std::string {
    Gemm gemm = draw_flag() ? draw_gemm() : draw_nearly_exact_gemm();
    if (draw_flag()) gemm.contract.rounding = Rounding::toward_zero;
    if (draw_flag()) gemm.contract.bias_rounding = gemm.contract.rounding;
    if (draw_flag()) draw_fp8_output(gemm, draw_from({1, 2, 24}));
    const uint32_t code = output_code(gemm, 0, exact_sum(gemm, 0, 0));
    const uint32_t expected = oracle::gemm_output(gemm, 0, 0);
    return ulp_distance(gemm.contract.out, code, expected) == 0 ? "" : describe_case(gemm);
  });
}

TEST(GemmOutput, TheResultScaleFollowsTheBiasAndTheCastSaturates) {
  Gemm gemm = dot_product(bf16, {16}, {1});
  gemm.contract = {.out = e4m3fn, .overflow = Overflow::saturate};
  gemm.bias = {8};
  const auto output = [&](float scale) {
    gemm.result_scale = scale;
    const std::vector sums{static_cast<float>(exact_sum(gemm, 0, 0))};
    std::byte code{};
    fast::store_outputs(gemm, 0, sums, 1, &code);
    EXPECT_TRUE(fast::differences(gemm, 0, sums, 1, &code).empty());
    EXPECT_EQ(static_cast<uint32_t>(code), oracle::gemm_output(gemm, 0, 0));
    return decode(e4m3fn, static_cast<uint8_t>(code));
  };
  EXPECT_EQ(output(2), 48);
  EXPECT_EQ(output(100), 448);
  gemm.contract.divides = true;
  EXPECT_EQ(output(2), 12);
  gemm.contract.overflow = Overflow::ieee;
  EXPECT_TRUE(std::isnan(output(0.01F)));
}

TEST(GemmOutput, TruncatedSlicesStayWithinTheirLimit) {
  int beyond_nearest = 0;
  for_all(600, [&]() -> std::string {
    Gemm gemm = draw_gemm();
    gemm.contract.partials = draw_from({bf16, f16});
    gemm.contract.splits = draw_from({1, 2, 8});
    const double if_nearest = estimate(gemm, 0, 0).wide;
    gemm.contract.rounding = Rounding::toward_zero;
    const Estimate bound = estimate(gemm, 0, 0);
    if (std::isinf(bound.narrow)) return "";
    Random random(draw_seed());
    for (const AnyUnit& unit : legal_units(gemm.a.codes.dtype())) {
      const double error = std::abs(legal_sum(gemm, unit, random) - bound.sum);
      if (!(error <= (unit.narrow ? bound.narrow : bound.wide))) return describe_case(gemm);
      beyond_nearest += !unit.narrow && error > if_nearest ? 1 : 0;
    }
    return "";
  });
  EXPECT_GT(beyond_nearest, 0);  // so the limit for nearest even would not have done
}

// A kernel may scale the finished sum, or fold the result scale into the scales and the bias.
TEST(GemmOutput, AnExactOneIsTheSameWhereverTheResultScaleEnters) {
  int exact = 0;
  for_all(1500, [&]() -> std::string {
    Gemm gemm = draw_nearly_exact_gemm();
    gemm.contract.partials = f32;
    draw_fp8_output(gemm, draw_from({1, 3, 12}));
    Gemm folded = gemm;
    folded.result_scale.reset();
    const auto factor = static_cast<float>(gemm.scaled(1));
    for (float& scale : folded.a.scales) scale *= factor;
    for (float& bias : folded.bias) bias *= factor;
    const bool in_range = std::abs(exponent_of(factor)) < 30 &&
                          std::abs(exponent_of(gemm.a.scales[0])) < 30 &&
                          std::abs(exponent_of(gemm.b.scales[0])) < 30;
    if (!in_range || !is_exact(gemm, 0, 0)) return "";
    ++exact;
    Random random(draw_seed());
    const AnyUnit unit = legal_units(gemm.a.codes.dtype()).front();
    const double sum = exact_sum(gemm, 0, 0);
    if (!std::isfinite(sum)) return "";
    const double last = static_cast<float>(legal_sum(gemm, unit, random)) * factor;
    const double first = legal_sum(folded, unit, random);
    if (last == gemm.scaled(sum) && first == last) return "";
    return fmt::format("{:a} and {:a} under {:a}: {}", first, last, factor, describe_case(gemm));
  });
  EXPECT_GT(exact, 100);
}

}  // namespace
}  // namespace fp8check::testing::gemm_output_test
