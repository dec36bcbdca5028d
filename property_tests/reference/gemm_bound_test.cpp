#include <fmt/format.h>
#include <gtest/gtest.h>

#include "gemm/bound.h"
#include "gemm/schedule.h"
#include "oracle/oracle.h"
#include "reference/gemm_cases.h"
#include "support/property.h"
#include "units/arch.h"

namespace fp8check::testing::gemm_bound_test {
namespace {

using enum Dtype;

struct Result {
  std::string unit;
  bool narrow;
  double sum;
};

// One random legal schedule for each unit.
std::vector<Result> legal_results(const Gemm& gemm, Random& random) {
  std::vector<Result> results;
  for (const AnyUnit& unit : legal_units(gemm.a.codes.dtype())) {
    results.push_back({unit.name, unit.narrow, legal_sum(gemm, unit, random)});
  }
  if (can_dequantize(gemm)) results.push_back({"f32", false, dequantized_sum(gemm, random)});
  return results;
}

void attack_limits(int cases) {
  int bounded = 0;
  double closest_narrow = 0;  // the largest share of a limit that an error took
  double closest_wide = 0;
  for_all(cases, [&]() -> std::string {
    const Gemm gemm = draw_gemm();
    const Estimate bound = estimate(gemm, 0, 0);
    if (!oracle::within(gemm, 0, 0, bound.sum, bound.error)) return "sum: " + describe_case(gemm);
    if (std::isinf(bound.narrow)) return "";
    ++bounded;
    Random random(draw_seed());
    for (const Result& result : legal_results(gemm, random)) {
      const double limit = result.narrow ? bound.narrow : bound.wide;
      const double error = std::abs(result.sum - bound.sum);
      if (!(error <= limit && limit <= bound.narrow)) {
        return fmt::format("{} gives {:a}, not {:a} +- {:a}: {}", result.unit, result.sum,
                           bound.sum, limit, describe_case(gemm));
      }
      double& closest = result.narrow ? closest_narrow : closest_wide;
      if (gemm.contract.partials == f32) closest = std::max(closest, error / limit);
    }
    return "";
  });
  EXPECT_GT(bounded, cases * 3 / 4);
  EXPECT_GT(closest_narrow, 0.5);
  EXPECT_GT(closest_wide, 0.1);
  ::testing::Test::RecordProperty("closest_narrow", std::to_string(closest_narrow));
  ::testing::Test::RecordProperty("closest_wide", std::to_string(closest_wide));
}

void attack_exactness(int cases) {
  int exact = 0;
  int rounded = 0;
  for_all(cases, [&]() -> std::string {
    Gemm gemm = draw_nearly_exact_gemm();
    gemm.contract.out = f32;
    const bool claimed = is_exact(gemm, 0, 0);
    if (!claimed && rounded > cases / 20) return "";
    const uint32_t expected = oracle::gemm_output(gemm, 0, 0);
    Random random(draw_seed());
    for (const Result& result : legal_results(gemm, random)) {
      if (ulp_distance(f32, output_code(gemm, 0, result.sum), expected) == 0) continue;
      rounded += 1;
      if (!claimed) return "";
      return fmt::format("{} gives {:a}, not {:a}: {}", result.unit, result.sum,
                         decode(f32, expected), describe_case(gemm));
    }
    if (!claimed) return "";
    ++exact;
    return oracle::within(gemm, 0, 0, estimate(gemm, 0, 0).sum, 0) ? "" : describe_case(gemm);
  });
  EXPECT_GT(exact, cases / 4);
  EXPECT_GT(rounded, cases / 20);
  ::testing::Test::RecordProperty("exact", exact);
}

void attack_every_cut(int cases) {
  int tight = 0;
  for_all(cases, [&]() -> std::string {
    Gemm gemm = draw_gemm();
    if (is_integer(gemm.a.codes.dtype())) return "";
    gemm.contract.promoted = true;
    gemm.contract.partials = f32;
    const Unit unit{"narrow", OneWindow{draw_from({32, 16}), 13, 13, -133}, Evidence::assumed};
    const MinMax cuts = every_cut(gemm, unit, 0, 0);
    if (cuts.low == -INFINITY && cuts.high == INFINITY) return "";
    tight += cuts.high - cuts.low < estimate(gemm, 0, 0).narrow / 4 ? 1 : 0;
    Random random(draw_seed());
    for (int i = 0; i < 8; ++i) {
      const double sum = legal_sum(gemm, any_unit(unit), random);
      if (sum >= cuts.low && sum <= cuts.high) continue;
      return fmt::format("{:a} is outside [{:a}, {:a}]: {}", sum, cuts.low, cuts.high,
                         describe_case(gemm));
    }
    return "";
  });
  EXPECT_GT(tight, cases / 3);
}

TEST(GemmBound, HoldsEveryLegalSchedule) { attack_limits(5000); }
TEST(GemmBound, ExactMeansThatEveryLegalScheduleAgrees) { attack_exactness(4000); }
TEST(GemmBound, EveryCutHoldsEveryScheduleOfItsUnit) { attack_every_cut(1000); }
TEST(SlowGemmBound, HoldsEveryLegalSchedule) { attack_limits(100000); }
TEST(SlowGemmBound, ExactMeansThatEveryLegalScheduleAgrees) { attack_exactness(100000); }
TEST(SlowGemmBound, EveryCutHoldsEveryScheduleOfItsUnit) { attack_every_cut(20000); }

// One product of 2^14, then products of `crumb`.
Gemm crumbs(int64_t k, double crumb) {
  std::vector<double> a(k, crumb);
  std::vector<double> b(k, 1);
  a[0] = b[0] = 128;
  return dot_product(e4m3fn, a, b);
}

Schedule with_unit(const Unit& unit, int64_t run = kPromotion) {
  return {.unit = unit, .run = run};
}
const Unit kOneBitShort{"short", OneWindow{32, 12, 12, -133}, Evidence::assumed};

double error_of(const Gemm& gemm, const Schedule& schedule) {
  return std::abs(replay(gemm, schedule, 0, 0) - exact_sum(gemm, 0, 0));
}

TEST(GemmBound, ExcludesAUnitThatIsOneBitShort) {
  const Gemm gemm = crumbs(128, 3.75);
  EXPECT_GT(error_of(gemm, with_unit(kOneBitShort)), estimate(gemm, 0, 0).narrow);
  EXPECT_GT(error_of(gemm, with_unit(narrow_stand_in())), estimate(gemm, 0, 0).wide);
}

TEST(GemmBound, ExcludesAMissingPromotion) {
  Gemm gemm = crumbs(4096, 1);
  const double error = error_of(gemm, with_unit(narrow_stand_in(), 0));
  EXPECT_GT(error, estimate(gemm, 0, 0).narrow);
  gemm.contract.promoted = false;
  EXPECT_LT(error, estimate(gemm, 0, 0).narrow);
}

// Each step's products cancel, but the unit keeps only the positive one, so its sum and with it
// its window keep growing while the exact sum stands still.
TEST(GemmBound, HoldsAnUnpromotedSumThatDrifts) {
  std::vector<double> a(1024, 1);
  for (double held = 1024; held < 16 * 1024;) {
    const double last_bit = pow2(exponent_of(held) - 13);
    a.insert(a.end(), 30, -0.875 * last_bit);
    a.insert(a.end(), {26 * last_bit, 0});
    held += 26 * last_bit;
  }
  Gemm gemm = dot_product(f16, a, std::vector<double>(a.size(), 1));
  gemm.contract.promoted = false;
  const double error = error_of(gemm, with_unit(narrow_stand_in(), 0));
  EXPECT_GT(error, 15 * 1024);
  EXPECT_LT(error, estimate(gemm, 0, 0).narrow);
}

TEST(GemmBound, IsInfiniteWhereNarrowSlicesOverflowInSomeOrder) {
  std::vector<double> a(2048);
  for (size_t i = 0; i < 16; ++i) a[128 * i] = i % 2 == 0 ? 88 : -88;
  Gemm gemm = dot_product(e4m3fn, a, std::vector<double>(a.size(), 96));
  gemm.contract.partials = f16;
  gemm.contract.splits = 16;
  Schedule schedule = with_unit(exact_stand_in());
  schedule.slice = 128;
  schedule.partials = f16;
  schedule.reduction = Schedule::Reduction::halves;
  ASSERT_FALSE(std::isfinite(replay(gemm, schedule, 0, 0)));
  EXPECT_EQ(estimate(gemm, 0, 0).wide, INFINITY);
}

TEST(GemmBound, ExactnessEndsAtFourteenBits) {
  const Gemm fits = dot_product(e4m3fn, {128, 1}, {64, 1});
  EXPECT_TRUE(is_exact(fits, 0, 0));
  EXPECT_EQ(error_of(fits, with_unit(kOneBitShort)), 1);
  const Gemm beyond = dot_product(e4m3fn, {128, 1}, {128, 1});
  EXPECT_FALSE(is_exact(beyond, 0, 0));
  EXPECT_EQ(error_of(beyond, with_unit(narrow_stand_in())), 1);
}

TEST(GemmBound, ExactnessEndsAtTwentyFourBitsAfterTheUnit) {
  Gemm gemm = dot_product(e4m3fn, {1}, {1});
  gemm.bias = {0x1p23F};
  EXPECT_TRUE(is_exact(gemm, 0, 0));
  gemm.bias = {0x1p24F};
  EXPECT_FALSE(is_exact(gemm, 0, 0));
}

TEST(GemmBound, IsNotExactWhereTheUnscaledSumOverflows) {
  std::vector<double> a(512);
  a[0] = a[128] = a[256] = a[384] = 0x1p126;
  Gemm gemm = dot_product(bf16, a, std::vector<double>(a.size(), 1));
  set_scales(gemm, gemm.k(), {0x1p-20F});
  ASSERT_EQ(replay(gemm, with_unit(exact_stand_in(), 0), 0, 0), INFINITY);
  EXPECT_FALSE(is_exact(gemm, 0, 0));
}

TEST(GemmBound, IsNotExactWhereAProductBesideAnInfOverflows) {
  std::vector<double> a(64);
  a[0] = INFINITY;
  a[32] = -0x1p100;
  Gemm gemm = dot_product(bf16, a, std::vector<double>(a.size(), 1));
  EXPECT_TRUE(is_exact(gemm, 0, 0));
  set_scales(gemm, gemm.k(), {0x1p40F});
  Schedule schedule = with_unit(exact_stand_in(), 32);
  schedule.fused = false;
  ASSERT_TRUE(std::isnan(replay(gemm, schedule, 0, 0)));
  EXPECT_FALSE(is_exact(gemm, 0, 0));
}

TEST(GemmBound, EveryCutTellsOneUnitFromAnother) {
  const Gemm gemm = crumbs(32, 1.75);
  const MinMax cuts = every_cut(gemm, narrow_stand_in(), 0, 0);
  EXPECT_NEAR(cuts.low, 16384, 0.01);
  EXPECT_NEAR(cuts.high, 16384, 0.01);
  EXPECT_EQ(replay(gemm, with_unit(exact_stand_in()), 0, 0), 16384 + 31 * 1.75);
}

}  // namespace
}  // namespace fp8check::testing::gemm_bound_test
