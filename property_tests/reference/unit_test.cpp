#include "units/unit.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "fast/gemm.h"
#include "numerics/format_traits.h"
#include "oracle/oracle.h"
#include "reference/gemm_cases.h"
#include "support/property.h"
#include "units/arch.h"
#include "units/parametric_unit.h"

namespace fp8check::testing::unit_test {
namespace {

using enum Dtype;

struct Product {
  int k;
  double a, b;
};

uint32_t bits(float x) { return std::bit_cast<uint32_t>(x); }

Unit fp8_unit(const char* arch, size_t index = 0) { return find_arch(arch).fp8_units().at(index); }
Unit half_unit(const char* arch) { return find_arch(arch).half_units().at(0); }

// K is 32, and the products that are not listed are zero.
uint32_t run(const Unit& unit, Dtype dtype, const std::vector<Product>& products, uint32_t c = 0,
             Dtype accumulator = f32) {
  std::vector<double> a(32);
  std::vector<double> b(32);
  for (const Product& product : products) {
    a[product.k] = product.a;
    b[product.k] = product.b;
  }
  const Gemm gemm = dot_product(dtype, a, b);
  return dot(unit, gemm.a.row(0, 0), gemm.b.row(0, 0), 32, accumulator, c);
}

// Worked out from the published rules, with an integer implementation of its own.
TEST(Unit, GivesTheWorkedExamples) {
  const auto check = [](const std::vector<Product>& products, float c,
                        const std::array<uint32_t, 6>& expected) {
    const std::array<uint32_t, 6> got{run(fp8_unit("sm_89"), e5m2, products, bits(c)),
                                      run(fp8_unit("sm_90"), e5m2, products, bits(c)),
                                      run(fp8_unit("sm_90", 1), e5m2, products, bits(c)),
                                      run(fp8_unit("sm_120"), e5m2, products, bits(c)),
                                      run(fp8_unit("gfx942"), e5m2fnuz, products, bits(c)),
                                      run(fp8_unit("gfx1201"), e5m2, products, bits(c))};
    EXPECT_EQ(got, expected);
    EXPECT_EQ(run(fp8_unit("sm_100"), e5m2, products, bits(c)), expected[3]);
  };
  check({{0, 0x1p-7, 0x1p-7}, {1, 0x1p-7, 0x1p-7}, {16, 1, 1}}, 0,
        {0x3F800400, 0x3F800000, 0x3F800400, 0x3F800400, 0x3F800400, 0x3F800400});
  check({{0, 1, 1}, {1, -1, 1}, {2, -0x1p-13, 0x1p-12}}, 0,
        {0, 0, 0xB3000000, 0xB3000000, 0, 0xB3800000});
  check({{0, 1, 1}, {1, -0x1p-13, 0x1p-13}, {2, -1, 1}}, 0, {0, 0, 0, 0, 0xB3800000, 0xB3800000});
  check({{0, 1, 1}}, 0x1.8p-24F,
        {0x3F800000, 0x3F800000, 0x3F800001, 0x3F800000, 0x3F800000, 0x3F800000});
  check({{0, -0x1.8p-12, 0x1p-12}, {2, 0x1p-16, 0x1p-16}}, 1,
        {0x3F800000, 0x3F800000, 0x3F7FFFFF, 0x3F7FFFFE, 0x3F7FFFFF, 0x3F7FFFFE});
}

TEST(Unit, AlignsByStoredExponents) {
  const Unit wgmma = fp8_unit("sm_90");
  EXPECT_EQ(run(wgmma, e4m3fn, {{0, 1.5, 1.5}, {1, -1, 1}, {2, 0x1p-6, 0x1p-7}}),
            bits(1.25F + 0x1p-13F));
  EXPECT_EQ(run(wgmma, e4m3fn, {{0, 1.125, 2}, {1, -1, 1}, {2, 0x1p-6, 0x1p-7}}), bits(1.25F));
  EXPECT_EQ(run(wgmma, e4m3fn, {{0, 448, 0}, {1, 0x1p-9, 0x1p-9}}), bits(0x1p-18F));
  EXPECT_EQ(run(wgmma, e4m3fn, {}, 0x3F8007FF), 0x3F800400);
}

TEST(Unit, FollowsEachVendorsSpecialValues) {
  struct Expected {
    const char* arch;
    uint32_t nan_factor, invalid, nan_c, huge_pair, underflow;
  };
  for (const Expected& vendor :
       {Expected{"sm_89", 0x7FFFFFFF, 0x7FFFFFFF, 0x7FFFFFFF, 0, 0},
        Expected{"sm_90", 0x7FFFFFFF, 0x7FFFFFFF, 0x7FFFFFFF, 0, 0},
        Expected{"gfx942", 0xFFC00000, 0xFFC00000, 0xFFC00000, 0xFFC00000, 0x80000000},
        Expected{"gfx1201", 0xFFC00A3D, 0xFFC00000, 0x7FC00001, 0, 0}}) {
    SCOPED_TRACE(vendor.arch);
    const Unit unit = half_unit(vendor.arch);
    EXPECT_EQ(run(unit, bf16, {{3, NAN, 0}}), vendor.nan_factor);
    EXPECT_EQ(run(unit, bf16, {{3, INFINITY, 0}}), vendor.invalid);
    EXPECT_EQ(run(unit, bf16, {{0, INFINITY, 1}, {31, INFINITY, -1}}), vendor.invalid);
    EXPECT_EQ(run(unit, bf16, {{0, INFINITY, 1}}, 0xFF800000), vendor.invalid);
    EXPECT_EQ(run(unit, bf16, {{0, 1, 1}}, 0x7F800001), vendor.nan_c);
    EXPECT_EQ(run(unit, bf16, {{0, INFINITY, -1}, {1, 5, 5}}), 0xFF800000);
    EXPECT_EQ(run(unit, bf16, {{0, 0x1p127, 1}, {1, 0x1p127, 1}}), 0x7F800000);
    EXPECT_EQ(run(unit, bf16, {{0, 0x1p100, 0x1p100}, {1, -0x1p100, 0x1p100}}), vendor.huge_pair);
    EXPECT_EQ(run(unit, bf16, {{31, -0x1p-76, 0x1p-76}}), vendor.underflow);
    EXPECT_EQ(run(unit, bf16, {{0, -0.0, 1}}, 0x80000000), 0);
  }
  EXPECT_EQ(run(fp8_unit("gfx1201"), e5m2, {{0, INFINITY, 0}}), 0xFFC00A3D);
}

TEST(Unit, Gfx942FloorsATinyCOnlyWithSixteenBitInputs) {
  EXPECT_EQ(run(half_unit("gfx942"), f16, {{0, 1, 1}}, bits(-0x1p-40F)), 0x3F7FFFFF);
  EXPECT_EQ(run(fp8_unit("gfx942"), e4m3fnuz, {{0, 1, 1}}, bits(-0x1p-40F)), 0x3F800000);
}

TEST(Unit, RoundsAnF16AccumulatorToNearest) {
  const Unit unit = half_unit("sm_90");
  EXPECT_EQ(run(unit, f16, {{0, 3, 0x1p-12}}, 0x3C00, f16), 0x3C01);
  EXPECT_EQ(run(unit, f16, {{0, 256, 256}}, 0, f16), 0x7C00);
  EXPECT_EQ(run(unit, f16, {{0, NAN, 1}}, 0, f16), 0x7FFF);
}

TEST(Unit, AppliesBlockScalesBeforeAligning) {
  std::vector<double> values(64);
  values[0] = values[32] = 1;
  const Gemm gemm = dot_product(e4m3fn, values, values);
  const auto scaled = [&](std::array<uint8_t, 2> a, std::array<uint8_t, 2> b, float c) {
    return dot(fp8_unit("sm_100"), {e4m3fn, gemm.a.codes.data(), a.data()},
               {e4m3fn, gemm.b.codes.data(), b.data()}, 64, f32, bits(c));
  };
  EXPECT_EQ(scaled({130, 0}, {126, 254}, 0.5), bits(5.5));
  EXPECT_EQ(scaled({152, 0}, {127, 0}, -1), bits(0x1p25F - 2));
  EXPECT_EQ(scaled({153, 0}, {127, 0}, -1), bits(0x1p26F));
  EXPECT_EQ(scaled({127, 255}, {127, 127}, 0), 0x7FFFFFFF);
}

constexpr ScaleFormat kE4m3Each16{e4m3fn, 16};

// A scale's fraction multiplies the products, and its stored exponent moves the window.
TEST(Unit, AlignsByTheStoredExponentsOfE4m3Scales) {
  std::vector<double> values(32);
  values[15] = values[16] = 1;
  const Gemm gemm = dot_product(e4m3fn, values, values);
  const Unit window = fp8_unit("sm_100");
  for (const Unit& unit : {window, Unit{"", as_parametric(window), Evidence::assumed}}) {
    const auto scaled = [&](double first, double second, float c) {
      const std::array<uint8_t, 2> codes{static_cast<uint8_t>(nearest_code(e4m3fn, first)),
                                         static_cast<uint8_t>(nearest_code(e4m3fn, second))};
      return dot(unit, {e4m3fn, gemm.a.codes.data(), codes.data(), kE4m3Each16}, gemm.b.row(0, 0),
                 32, f32, bits(c));
    };
    EXPECT_EQ(scaled(448, 1.125, 0.5), bits(449.625));
    EXPECT_EQ(scaled(0, 0, 0x1p-100F), bits(0x1p-100F));
    // The subnormal 2^-9 counts at 2^-6, so the window's 25 bits end at 2^-31.
    EXPECT_EQ(scaled(0x1p-9, 0, 0x1p-31F), bits(0x1p-9F + 0x1p-31F));
    EXPECT_EQ(scaled(0x1p-9, 0, 0x1p-32F), bits(0x1p-9F));
    EXPECT_EQ(scaled(1, NAN, 0), 0x7FFFFFFF);
  }
}

// Any finite codes, under any positive e4m3 scale for each 16.
Gemm gemm_with_e4m3_scales(Random& random, int64_t rows, int64_t k) {
  const auto operand = [&] {
    Operand made{Tensor(e4m3fn, {rows, k}), {}, 1, ceil_div(k, 16)};
    for (int64_t i = 0; i < made.codes.size(); ++i) {
      made.codes.set_code(i, random.below(0x7F) + 0x80 * random.below(2));
    }
    for (int64_t i = 0; i < rows * made.groups; ++i) {
      made.scales.push_back(static_cast<float>(decode(e4m3fn, random.between(1, 0x7E))));
    }
    return made;
  };
  return {operand(), operand(), 16, {}, {.out = f32}};
}

TEST(Unit, AppliesE4m3ScalesForEach16Exactly) {
  constexpr int64_t kRows = 3;
  const Unit exact{"exact", ExactStep{128}, Evidence::assumed};
  Random random(1);
  for (int64_t k = 1; k <= 128; ++k) {
    const Gemm gemm = gemm_with_e4m3_scales(random, kRows, k);
    for (const Unit& unit : {exact, Unit{"parametric", as_parametric(exact), Evidence::assumed}}) {
      const Schedule schedule{.unit = unit,
                              .run = 0,
                              .scaling = Schedule::Scaling::in_unit,
                              .scale_format = kE4m3Each16};
      const std::vector<float> tile = fast::replay(gemm, schedule, {0, 0, kRows, kRows});
      for (int64_t i = 0; i < kRows * kRows; ++i) {
        const uint32_t expected = oracle::gemm_output(gemm, i / kRows, i % kRows);
        ASSERT_EQ(bits(replay(gemm, schedule, i / kRows, i % kRows)), expected)
            << unit.name << ", K = " << k;
        ASSERT_EQ(bits(tile[i]), expected) << unit.name << ", K = " << k;
      }
    }
  }
}

TEST(Unit, IntegersWrapOrSaturateAfterEachStep) {
  const Unit wraps = units_for(find_arch("sm_90"), int8, int8).at(0);
  EXPECT_EQ(run(wraps, int8, {{0, -128, -128}, {31, 127, -3}}, 5, int32), 16384 - 381 + 5);
  EXPECT_EQ(run(wraps, int8, {{0, 1, 2}}, INT32_MAX, int32), 0x80000001);
  const Unit clamps{"clamp", IntegerStep{8, true}, Evidence::published};
  EXPECT_EQ(run(clamps, int8, {{0, 1, 2}, {8, -1, 2}}, INT32_MAX, int32), INT32_MAX - 2);
}

TEST(Unit, OnlyAdaAndHopperFp8AreNarrow) {
  std::vector<std::string> narrow;
  for (const Arch& arch : all_archs()) {
    for (const Unit& unit : arch.fp8_units()) {
      if (is_narrow(unit)) narrow.push_back(arch.name + " " + unit.name);
    }
  }
  EXPECT_EQ(narrow, (std::vector<std::string>{"sm_89 mma.sync", "sm_90 wgmma"}));
  EXPECT_TRUE(units_for(find_arch("gfx942"), e4m3fn, e4m3fn).empty());
  EXPECT_TRUE(units_for(find_arch("sm_90"), f16, bf16).empty());
}

// Each term and each partial result loses under one last bit of the sum of all magnitudes.
TEST(Unit, StaysWithinItsPrecisionOfTheOracle) {
  for_all(300, []() -> std::string {
    const Dtype dtype = draw_from({e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, f16, bf16});
    std::vector<double> a(draw(1, 70));
    std::vector<double> b(a.size());
    Random random(draw_seed());
    double magnitude = 0;
    for (size_t k = 0; k < a.size(); ++k) {
      for (double* x : {&a[k], &b[k]}) {
        *x = round_to(dtype,
                      std::ldexp(random.sign() + random.uniform() / 2, random.between(-5, 6)));
      }
      magnitude += std::abs(a[k] * b[k]);
    }
    const Gemm gemm = dot_product(dtype, a, b);
    for (const AnyUnit& unit : legal_units(dtype)) {
      const float sum = unit.sum(gemm.a.row(0, 0), gemm.b.row(0, 0), gemm.k(), 0);
      const double last_bit = magnitude * (unit.narrow ? 0x1p-13 : 0x1p-23);
      if (!oracle::within(gemm, 0, 0, sum, last_bit * (1.25 * gemm.k() + 2))) {
        return unit.name;
      }
    }
    const bool one_step = gemm.k() <= 32;
    const uint32_t exact =
        dot(exact_stand_in(), gemm.a.row(0, 0), gemm.b.row(0, 0), gemm.k(), f32, 0);
    return !one_step || exact == oracle::gemm_output(gemm, 0, 0) ? ""
                                                                 : "the exact unit rounds twice";
  });
}

}  // namespace
}  // namespace fp8check::testing::unit_test
