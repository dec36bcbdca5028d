// Fitting a unit that is hidden from the fit.
#include "identify/fit.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "core/profile.h"
#include "fast/parallel.h"
#include "identify/parameters.h"
#include "reference/members.h"
#include "tools/identify/hidden_unit.h"

namespace fp8check::testing::fit_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

struct Hidden {
  std::string name;
  Unit unit;
  Keys keys;
};

void expect_recovered(const Hidden& hidden) {
  SCOPED_TRACE(hidden.name);
  const UnitFit found = fit(filled_cases(outputs_of(hidden.unit), hidden.keys));
  ASSERT_EQ(found.objection, "");
  EXPECT_GE(found.confirmed_on, 100'000);
  EXPECT_EQ(found.other_bits, 0);
  for (const Case& fresh : filled_cases(outputs_of(hidden.unit), hidden.keys, 77)) {
    const Tensor replayed = outputs_of(unit_with(found.unit))(fresh);
    const Tensor& out = fresh.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      ASSERT_EQ(ulp_distance(Dtype::f32, replayed.code(i), out.code(i)), 0)
          << fresh.name << " " << i;
    }
  }
}

void expect_recovered(const std::vector<Hidden>& all) {
  fast::parallel_for(std::ssize(all), [&](int64_t i) { expect_recovered(all[i]); });
}

std::vector<Hidden> members(ParametricUnit (*draw)(Random&), int first, int count) {
  const std::vector<Keys> forms{{},
                                {{"a_dtype", "e5m2"}, {"b_dtype", "e5m2"}, {"scaled", "true"}},
                                {{"a_dtype", "f16"}},
                                {{"b_dtype", "e5m2"}}};
  std::vector<Hidden> all;
  for (int seed = first; seed < first + count; ++seed) {
    Random random(seed);
    all.push_back({"seed " + std::to_string(seed),
                   {"hidden", draw(random), Evidence::measured},
                   forms[seed % forms.size()]});
  }
  return all;
}

TEST(Probe, RecoversEachKnownUnit) {
  std::vector<Hidden> all;
  for (const Arch& arch : all_archs()) {
    for (const auto& [units, dtype] :
         {std::pair(arch.fp8_units(), "e4m3fn"), {arch.half_units(), "bf16"}}) {
      for (const Unit& unit : units) {
        const bool is_new = std::ranges::none_of(all, [&](const Hidden& other) {
          return other.unit.family == unit.family && other.unit.expansion == unit.expansion;
        });
        if (is_new)
          all.push_back({arch.name + " " + unit.name + " " + dtype, unit, {{"a_dtype", dtype}}});
      }
    }
  }
  EXPECT_GE(all.size(), 13);
  expect_recovered(all);
}

TEST(Probe, RecoversOtherMembersOfTheFamily) { expect_recovered(members(plausible_member, 0, 4)); }

TEST(Probe, FindsAFlushedCThatOnlyZeroSignsShow) {
  expect_recovered(members(plausible_member, 84, 1));
}

TEST(SlowProbe, RecoversManyMembersOfTheFamily) {
  expect_recovered(members(plausible_member, 4, 96));
}

TEST(Probe, SaysWhatItFound) {
  const Names words = in_words(fit(filled_cases(outputs_of(two_level_unit()))).unit);
  EXPECT_THAT(words, Contains("A step adds 64 products to c."));
  EXPECT_THAT(words, Contains("A step has 8 groups of 8, of consecutive k."));
  EXPECT_THAT(words, Contains("Each product is truncated toward zero to 13 bits below the largest "
                              "exponent of its group."));
  EXPECT_THAT(words, Contains(HasSubstr("Each group's sum is floored to 24 bits")));
  EXPECT_THAT(words, Contains("NaN is 0xFFC00000."));
}

constexpr int64_t kSomeEffort = kFullEffort / 20;

TEST(Probe, DeclinesAUnitOutsideTheFamily) {
  const UnitFit found = fit(filled_cases(outputs_of(odd_unit())), kSomeEffort);
  EXPECT_THAT(found.objection, HasSubstr("no model of a tensor core"));
  EXPECT_GT(found.missed, 0);
  EXPECT_GT(found.largest_ulps, 0);
  // At most 256 products lose 2^-17 each, and c may have grown.
  EXPECT_GT(found.largest_error, 0x1p-17);
  EXPECT_LT(found.largest_error, 0x1p-4);
}

// Wherever it lies: in the half that is fitted, or in the other.
TEST(Probe, DeclinesForOneWrongBit) {
  for (const int64_t row : {0, 16}) {
    std::vector<Case> cases = filled_cases(outputs_of(find_arch("sm_100").fp8_unit()));
    Tensor& out =
        std::ranges::find(cases, "mma-realistic-64x64x32", &Case::name)->tensors.at("out");
    out.set_code(row * 64, out.code(row * 64) ^ 1);
    const UnitFit found = fit(cases, kSomeEffort);
    EXPECT_NE(found.objection, "");
    EXPECT_EQ(found.missed, 1);
    EXPECT_EQ(found.largest_ulps, 1);
  }
}

TEST(Probe, CountsNoDotProductTwice) {
  const std::vector<Case> few = filled_cases(outputs_of(two_level_unit()), {}, 1, Level::quick);
  std::vector<Case> copies;
  for (int i = 0; i < 10; ++i) copies.insert(copies.end(), few.begin(), few.end());
  EXPECT_THAT(fit(copies).objection, HasSubstr("it takes 100000 further dot products to"));
}

TEST(Probe, IsNotConfirmedByEasySums) {
  std::vector<Case> easy;
  for (const PlannedCase& planned :
       plan({"mma", "gfx950", {"512x512x32"}, {}, Level::quick, 1, {}, {}})) {
    if (!planned.name.starts_with("mma-integers")) continue;
    easy.push_back(planned.make());
    easy.back().tensors["out"] = outputs_of(two_level_unit())(easy.back());
  }
  EXPECT_THAT(fit(easy).objection, HasSubstr("need rounding"));
}

}  // namespace
}  // namespace fp8check::testing::fit_test
