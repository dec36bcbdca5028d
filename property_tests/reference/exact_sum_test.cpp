#include "numerics/exact_sum.h"

#include <gtest/gtest.h>

#include "numerics/format_traits.h"
#include "oracle/oracle.h"
#include "reference/gemm_cases.h"
#include "support/property.h"

namespace fp8check::testing::exact_sum_test {
namespace {

TEST(ExactSum, RoundsLikeTheOracleInEveryDirection) {
  for_all(2000, []() -> std::string {
    const int64_t count = draw(0, 12);
    const int spread = draw_from({2, 30, 100});
    const bool few_bits = draw_flag();  // which makes ties, and sums just beside them
    Random random(draw_seed());
    const auto value = [&] {
      return std::ldexp(few_bits ? random.sign() : random.normal(), -random.between(0, spread));
    };
    std::vector<std::pair<double, double>> pairs;
    for (int64_t i = 0; i < count; ++i) {
      pairs.emplace_back(value(), value());
      const auto [x, y] = pairs[random.below(std::ssize(pairs))];
      if (random.below(3) == 0) pairs.emplace_back(-x * y, 1);
    }
    ExactSum sum;
    for (const auto& [x, y] : pairs) sum.add_product(x, y);
    for (const Rounding rounding : {Rounding::nearest_even, Rounding::up, Rounding::down}) {
      if (encode(Dtype::f32, sum.value(), rounding, Overflow::ieee) !=
          oracle::sum_of_products(Dtype::f32, pairs, rounding)) {
        return "the sums differ";
      }
    }
    return "";
  });
}

TEST(ExactSum, KeepsSpecialValues) {
  ExactSum sum;
  sum.add(INFINITY);
  sum.add(-1);
  EXPECT_EQ(sum.value(), INFINITY);
  sum.add_product(INFINITY, -2);
  EXPECT_TRUE(std::isnan(sum.value()));
}

TEST(ExactSum, GivesTheOraclesGemmOutput) {
  for_all(500, []() -> std::string {
    Gemm gemm = draw_gemm(2, 3);
    if (draw(0, 9) == 9) gemm.a.codes.set_value(draw(0, 2 * gemm.k() - 1), INFINITY);
    const int64_t row = draw(0, 1);
    const int64_t column = draw(0, 2);
    const uint32_t code = output_code(gemm, column, exact_sum(gemm, row, column));
    const uint32_t expected = oracle::gemm_output(gemm, row, column);
    return ulp_distance(gemm.contract.out, code, expected) == 0 ? "" : describe_case(gemm);
  });
}

TEST(Oracle, SeesBitsThatADoubleLoses) {
  Gemm gemm = dot_product(Dtype::bf16, {256, 1, 0x1p-100}, {1, 1, 0x1p-100});
  gemm.contract.out = Dtype::bf16;
  EXPECT_EQ(oracle::decode(Dtype::bf16, oracle::gemm_output(gemm, 0, 0)), 258);
  EXPECT_TRUE(oracle::within(gemm, 0, 0, 257, 0x1p-200));
  EXPECT_FALSE(oracle::within(gemm, 0, 0, 257, 0x1p-201));
  EXPECT_FALSE(oracle::within(gemm, 0, 0, NAN, 1));
  gemm.bias = {-256};
  EXPECT_EQ(oracle::decode(Dtype::bf16, oracle::gemm_output(gemm, 0, 0)), 1);
  gemm.contract.bias_after_round = true;
  EXPECT_EQ(oracle::decode(Dtype::bf16, oracle::gemm_output(gemm, 0, 0)), 2);
}

}  // namespace
}  // namespace fp8check::testing::exact_sum_test
