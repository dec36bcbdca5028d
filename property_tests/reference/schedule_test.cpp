#include "gemm/schedule.h"

#include <gtest/gtest.h>

#include <set>

#include "gemm/bound.h"
#include "reference/gemm_cases.h"
#include "support/property.h"
#include "units/arch.h"

namespace fp8check::testing::schedule_test {
namespace {

using Scaling = Schedule::Scaling;
using Order = Schedule::Order;
using Reduction = Schedule::Reduction;

constexpr int64_t kLength = 488;  // four blocks, the last one ragged

// A random dot product, with the pieces from which the tests write schedules out by hand.
struct Element {
  Element(uint64_t seed, int64_t group) {
    Random random(seed);
    std::vector<double> a(kLength);
    std::vector<double> b(kLength);
    for (double& x : a) x = 30 * random.normal();
    for (double& x : b) x = 30 * random.normal();
    gemm = dot_product(Dtype::e4m3fn, a, b);
    std::vector<float> scales(ceil_div(kLength, group));
    for (float& scale : scales) scale = static_cast<float>(random.uniform());
    set_scales(gemm, group, scales, sb = static_cast<float>(random.uniform()));
  }

  [[nodiscard]] float sum(int64_t begin, int64_t end, float c = 0) const {
    return any_unit(narrow_stand_in())
        .sum(gemm.a.row(0, begin), gemm.b.row(0, begin), std::min(end, kLength) - begin, c);
  }
  [[nodiscard]] float block(int64_t i) const { return sum(128 * i, 128 * i + 128); }
  [[nodiscard]] float sa(int64_t i) const { return gemm.a.scales[i]; }
  [[nodiscard]] float replayed(const Schedule& schedule) const {
    return replay(gemm, schedule, 0, 0);
  }

  Gemm gemm;
  float sb;
};

const Unit& unit() { return narrow_stand_in(); }

TEST(Schedule, ScalesEachRunInItsOrder) {
  bool all_differed = false;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Element e(seed, 128);
    float fused = 0;
    float a_first = 0;
    float b_first = 0;
    for (int i = 0; i < 4; ++i) {
      fused = std::fma(e.block(i), e.sa(i) * e.sb, fused);
      a_first += e.block(i) * e.sa(i) * e.sb;
      b_first = std::fma(e.block(i) * e.sb, e.sa(i), b_first);
    }
    ASSERT_EQ(e.replayed({.unit = unit()}), fused);
    ASSERT_EQ(e.replayed({.unit = unit(), .run = 0}), fused);
    ASSERT_EQ(e.replayed({.unit = unit(), .order = Order::a_then_b, .fused = false}), a_first);
    ASSERT_EQ(e.replayed({.unit = unit(), .order = Order::b_then_a}), b_first);
    all_differed = all_differed || std::set<float>{fused, a_first, b_first}.size() == 3;
  }
  EXPECT_TRUE(all_differed);
}

TEST(Schedule, AddsSlicesInItsOrder) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Element e(seed, 128);
    const auto s = [&](int i) { return e.block(i) * (e.sa(i) * e.sb); };
    const auto narrow = [](float x) { return static_cast<float>(round_to(Dtype::bf16, x)); };
    Schedule schedule{.unit = unit(), .slice = 128};
    ASSERT_EQ(e.replayed(schedule), s(0) + s(1) + s(2) + s(3));
    schedule.reduction = Reduction::neighbours;
    ASSERT_EQ(e.replayed(schedule), (s(0) + s(1)) + (s(2) + s(3)));
    schedule.reduction = Reduction::halves;
    ASSERT_EQ(e.replayed(schedule), (s(0) + s(2)) + (s(1) + s(3)));
    schedule.partials = Dtype::bf16;
    ASSERT_EQ(e.replayed(schedule),
              narrow(narrow(narrow(s(0)) + narrow(s(2))) + narrow(narrow(s(1)) + narrow(s(3)))));
  }
}

TEST(Schedule, EndsARunAtASliceAndAtAScale) {
  const Element e(1, 128);
  const auto add = [&](int64_t begin, int64_t end, float acc) {
    return std::fma(e.sum(begin, end), e.sa(begin / 128) * e.sb, acc);
  };
  EXPECT_EQ(e.replayed({.unit = unit(), .slice = 192}),
            add(128, 192, add(0, 128, 0)) + add(256, 384, add(192, 256, 0)) + add(384, 512, 0));
}

TEST(Schedule, AppliesOneScaleAndTheBiasWhereItSays) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Element e(seed, kLength);
    const float scale = e.sa(0) * e.sb;
    const float bias = 1234.567F;
    e.gemm.bias = {bias};
    ASSERT_EQ(e.replayed({.unit = unit(), .scaling = Scaling::once}),
              std::fma(e.block(0) + e.block(1) + e.block(2) + e.block(3), scale, bias));
    ASSERT_EQ(e.replayed({.unit = unit(), .run = 0, .scaling = Scaling::each_slice, .slice = 256}),
              e.sum(0, 256) * scale + e.sum(256, 512) * scale + bias);
    ASSERT_EQ(e.replayed({.unit = unit(), .run = 256, .bias = Schedule::Bias::first}),
              std::fma(e.sum(256, 512), scale, std::fma(e.sum(0, 256), scale, bias)));
    e.gemm.contract.bias_after_round = true;
    ASSERT_EQ(e.replayed({.unit = unit(), .run = 0}), e.sum(0, 512) * scale);
  }
}

TEST(Schedule, ChainsAcrossScalesInTheUnit) {
  Element e(1, 256);
  set_scales(e.gemm, 128, {1, 1, 4, 4}, 0.5);
  EXPECT_EQ(e.replayed({.unit = unit(), .run = 0, .scaling = Scaling::in_unit}),
            e.sum(256, 512, e.sum(0, 256) / 4) * 2);
}

TEST(Schedule, NamesItsFault) {
  Gemm gemm = Element(1, kLength).gemm;
  const Schedule split{.unit = unit(), .slice = 128, .partials = Dtype::bf16};
  EXPECT_EQ(fault_of(gemm, {.unit = unit()}), "");
  EXPECT_EQ(fault_of(gemm, {.unit = exact_stand_in(), .run = 0}), "");
  EXPECT_EQ(fault_of(gemm, {.unit = unit(), .run = 160}), "no-promotion");
  EXPECT_EQ(fault_of(gemm, {.unit = unit(), .rounding = Rounding::nearest_away}), "ties-away");
  EXPECT_EQ(fault_of(gemm, split), "splitk-narrow-partials");
  gemm.bias = {1};
  EXPECT_EQ(
      fault_of(gemm, {.unit = unit(), .scaling = Scaling::once, .bias = Schedule::Bias::first}),
      "bias-misplaced");
  gemm.contract = {.promoted = false, .partials = Dtype::bf16, .splits = 4};
  EXPECT_EQ(fault_of(gemm, {.unit = unit(), .run = 0}), "");
  EXPECT_EQ(fault_of(gemm, split), "");
  gemm.contract.splits = 3;
  EXPECT_EQ(fault_of(gemm, split), "splitk-narrow-partials");
}

// Any Schedule that can run this GEMM, legal or not.
Schedule draw_schedule(const Gemm& gemm) {
  std::vector<Scaling> scalings{Scaling::each_run};
  if (gemm.a.groups == 1) scalings.insert(scalings.end(), {Scaling::each_slice, Scaling::once});
  const auto e8m0 = [](const Operand& operand) {
    return std::all_of(operand.scales.begin(), operand.scales.end(),
                       [](float scale) { return round_to(Dtype::e8m0, scale) == scale; });
  };
  const bool integer = is_integer(gemm.a.codes.dtype());
  if (!integer && e8m0(gemm.a) && e8m0(gemm.b)) scalings.push_back(Scaling::in_unit);
  return {integer ? units_for(find_arch("cpu"), Dtype::int8, Dtype::int8)[0]
                  : draw_from({unit(), exact_stand_in()}),
          32 * draw(0, 5),
          draw_from(scalings),
          static_cast<Order>(draw(0, 2)),
          draw_flag(),
          draw_flag() ? 32 * draw(1, 8) : 0,
          static_cast<Reduction>(draw(0, 2)),
          draw_from({Dtype::f32, gemm.contract.partials}),
          static_cast<Schedule::Bias>(draw(0, 1))};
}

// Otherwise the ways to a verdict would disagree on what is legal.
TEST(Schedule, WithNoFaultKeepsTheBounds) {
  constexpr int kCases = 10000;
  int legal = 0;
  for_all(kCases, [&]() -> std::string {
    const Gemm gemm = draw_flag() ? draw_nearly_exact_gemm() : draw_gemm();
    const Schedule schedule = draw_schedule(gemm);
    if (!fault_of(gemm, schedule).empty()) return "";
    ++legal;
    const Estimate bound = estimate(gemm, 0, 0);
    if (!std::isfinite(bound.sum)) return "";
    double limit = is_narrow(schedule.unit) ? bound.narrow : bound.wide;
    if (is_exact(gemm, 0, 0)) limit = 0;
    if (std::isinf(limit) || std::abs(replay(gemm, schedule, 0, 0) - bound.sum) <= limit) return "";
    return describe(gemm, schedule) + ": " + describe_case(gemm);
  });
  EXPECT_GT(legal, kCases / 2);
}

}  // namespace
}  // namespace fp8check::testing::schedule_test
