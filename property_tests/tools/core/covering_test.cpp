// What the covering design promises, checked from the planned shapes alone.
#include <gmock/gmock.h>

#include <bit>
#include <sstream>

#include "core/plan.h"
#include "core/random_data.h"
#include "run/large_cases.h"
#include "selftest/shape_triggers.h"
#include "support/paths.h"
#include "tools/each_operation.h"

namespace fp8check::testing::covering_test {
namespace {

using ::testing::Contains;
using ::testing::IsEmpty;
using ::testing::IsSupersetOf;

Request at_level(const std::string& kernel, Level level, uint64_t seed = 1) {
  Request request = request_for(kernel, "sm_90");
  request.level = level;
  request.seed = seed;
  return request;
}

std::set<std::string> names_of(const Request& request) {
  const Names names = names_in(plan(request));
  return {names.begin(), names.end()};
}

int octave_of(int64_t length) { return static_cast<int>(std::bit_width<uint64_t>(length)) - 1; }

// M, N and K reach 2^14, 2^15 and 2^15.
constexpr std::array kLastOctaves{14, 15, 15};

TEST(Covering, MeetsEachPairOfOctavesUnderTheCapAndTheRestAtThorough) {
  for (const auto& [level, cap] : {std::pair(Level::standard, 24), {Level::thorough, 30}}) {
    std::set<std::array<int, 4>> met;  // two axes and their octaves
    for (const PlannedCase& planned : plan(at_level("blockscale", level, 5))) {
      for (const auto& [one, other] : {std::pair(0, 1), {0, 2}, {1, 2}}) {
        if (planned.probe != "positions") continue;
        met.insert({one, other, octave_of(planned.shape[one]), octave_of(planned.shape[other])});
      }
    }
    for (const auto& [one, other] : {std::pair(0, 1), {0, 2}, {1, 2}}) {
      for (int first = 0; first <= kLastOctaves[one]; ++first) {
        for (int second = 0; second <= std::min(kLastOctaves[other], cap - first); ++second) {
          EXPECT_TRUE(met.contains({one, other, first, second}))
              << "axes " << one << " and " << other << " at 2^" << first << " and 2^" << second;
        }
      }
    }
  }
}

TEST(Covering, MeetsBothSidesOfEachPowerOfTwo) {
  std::array<std::set<int64_t>, 3> lengths;
  for (const PlannedCase& planned : plan(at_level("blockscale", Level::standard, 6))) {
    for (size_t axis = 0; axis < lengths.size(); ++axis) lengths[axis].insert(planned.shape[axis]);
  }
  for (size_t axis = 0; axis < lengths.size(); ++axis) {
    for (int64_t power = 4; power < 1 << kLastOctaves[axis]; power *= 2) {
      EXPECT_THAT(lengths[axis], IsSupersetOf({power - 1, power, power + 1, 2 * power - 1}));
    }
  }
}

TEST(Covering, TakesEachPowerOfTwoPastEveryThresholdOfTheOtherDimensions) {
  std::map<std::array<int64_t, 3>, int64_t> longest;  // by an axis, its length and another axis
  for (const PlannedCase& planned : plan(at_level("blockscale", Level::standard, 8))) {
    for (int64_t i = 0; i < 9; ++i) {
      int64_t& most = longest[{i / 3, planned.shape[i / 3], i % 3}];
      most = std::max(most, planned.shape[i % 3]);
    }
  }
  for (int64_t i = 0; i < 9; ++i) {
    for (int power = 0; power <= kLastOctaves[i / 3] && i / 3 != i % 3; ++power) {
      EXPECT_GE((longest[{i / 3, 1 << power, i % 3}]),
                1 << std::min(kLastOctaves[i % 3], 24 - power));
    }
  }
}

TEST(Covering, StillVariesTheTokensOfWeightsThatPassEveryCap) {
  Request request = at_level("moe", Level::standard);
  for (const auto& [name, length] : {std::pair("E", 128), {"H", 2048}, {"I", 768}, {"topk", 8}}) {
    request.supports.dimensions[name] = {1, length, length};
  }
  std::set<int> octaves;
  for (const PlannedCase& planned : plan(request)) octaves.insert(octave_of(planned.shape[0]));
  for (int octave = 0; octave <= 14; ++octave) EXPECT_THAT(octaves, Contains(octave));
}

TEST(Covering, FindsKvHeadsForAnyLimitOnTheQueryHeads) {
  for (const Range& heads : {Range{1, 1, 64}, {1, 28, 28}, {1, 32, 32}}) {
    Request request = at_level("attention", Level::standard);
    request.supports.dimensions["Hq"] = heads;
    for (const PlannedCase& planned : plan(request)) {
      const int64_t hq = planned.shape[3];
      ASSERT_TRUE(heads.min <= hq && hq <= heads.max && hq % planned.shape[4] == 0) << planned.name;
    }
  }
}

TEST(Covering, PassesOverOnlyCasesThatAreLikeManyFailures) {
  const Request request = at_level("blockscale", Level::standard);
  const std::vector<PlannedCase> cases = plan(request);
  for (const int64_t most_right : {0, 64, 1 << 20}) {
    FailureBudget budget(request, cases);
    size_t passed_over = 0;
    for (const PlannedCase& planned : cases) {
      const bool fails = planned.shape[0] > most_right;
      if (budget.allows(planned)) {
        budget.note(planned, fails);
      } else {
        ++passed_over;
        EXPECT_TRUE(planned.is_covering && planned.shape[0] >= most_right) << planned.name;
      }
    }
    EXPECT_EQ(passed_over > cases.size() / 2, most_right == 0);
  }
}

TEST(Covering, GivesEachOctaveEveryKindOfProbe) {
  std::map<std::string, std::array<std::set<int>, 3>> met;
  for (const PlannedCase& planned : plan(at_level("blockscale", Level::standard, 7))) {
    for (size_t axis = 0; axis < 3; ++axis) {
      met[planned.probe][axis].insert(octave_of(planned.shape[axis]));
    }
  }
  for (const auto& [kind, octaves] : met) {
    if (kind == "promotion" || kind == "unit") continue;  // only some contracts have them
    for (size_t axis = 0; axis < 3; ++axis) {
      // Some kinds need three blocks of K.
      for (int octave = axis == 2 ? 8 : 0; octave <= kLastOctaves[axis]; ++octave) {
        EXPECT_THAT(octaves[axis], Contains(octave)) << kind << " on axis " << axis;
      }
    }
  }
}

TEST(Covering, MeetsEachRatioOfHeadsInDecodeAndPrefill) {
  std::set<std::pair<int64_t, bool>> met;
  for (const PlannedCase& planned : plan(at_level("paged-attention", Level::standard))) {
    const int64_t queries = planned.shape[1];
    if (queries == 1 || queries > 64)
      met.emplace(planned.shape[3] / planned.shape[4], queries == 1);
  }
  for (int64_t ratio = 1; ratio <= 128; ratio *= 2) {
    EXPECT_THAT(met, IsSupersetOf({std::pair(ratio, true), std::pair(ratio, false)}));
  }
}

TEST(Covering, HasTheLayersOfModels) {
  std::set<Shape> weights;
  for (const PlannedCase& planned : plan(at_level("blockscale", Level::standard))) {
    weights.insert({planned.shape[1], planned.shape[2]});
  }
  EXPECT_THAT(weights, IsSupersetOf(std::vector<Shape>{{36864, 7168}, {576, 7168}, {2048, 768}}));
}

TEST(Covering, LetsTheSeedPickTheMembers) {
  EXPECT_EQ(names_of(at_level("quant-group", Level::standard, 3)),
            names_of(at_level("quant-group", Level::standard, 3)));
  EXPECT_NE(names_of(at_level("quant-group", Level::standard, 3)),
            names_of(at_level("quant-group", Level::standard, 4)));
}

TEST(Covering, AddsNothingToShapesThatAreGiven) {
  for (const PlannedCase& planned : plan(request_for("blockscale", "sm_90", {"4x256x512"}))) {
    EXPECT_EQ(planned.shape, (Shape{4, 256, 512}));
  }
}

TEST(Covering, LeavesOutOnlyItsOwnLargestCasesWhereSpaceIsShort) {
  const Request request = at_level("a16w16", Level::standard);
  std::vector<PlannedCase> cases = plan(request);
  const size_t all = cases.size();
  const Names left_out = leave_out_large_cases(request, Scarce::file_space, cases);
  EXPECT_EQ(cases.size() + left_out.size(), all);
  EXPECT_THAT(names_in(cases), IsSupersetOf(names_in(listed_cases(request))));
  int64_t bytes = 0;
  for (const PlannedCase& planned : cases) {
    bytes += 2 * (planned.shape[0] + planned.shape[1]) * planned.shape[2];
  }
  EXPECT_GT(bytes, 500'000'000);
  EXPECT_LT(bytes, 1'000'000'000);
}

class PlanOfEach : public OnEachOperation {};

TEST_P(PlanOfEach, ReachesNearlyEveryTriggerThatTheListsAloneDoNot) {
  const ReachScore score = score_reach(at_level(GetParam()->name(), Level::standard, 2), 2000, 0);
  EXPECT_LE(score.not_reached.size(), 20) << fmt::to_string(fmt::join(score.not_reached, "\n"));
  EXPECT_LT(score.reached_by_lists, 1800);
}

// A line of the file has a kernel, a kind of probe, and each of its shapes with its last number.
TEST_P(PlanOfEach, KeepsTheCaseNamesOfTheRelease) {
  const std::set<std::string> names = names_of(at_level(GetParam()->name(), Level::standard));
  std::istringstream lines(
      read_text(source_dir() / "property_tests/tools/report/release-0.1.0/case-names.txt"));
  Names lost;
  for (std::string line, kernel, kind; std::getline(lines, line);) {
    std::istringstream words(line);
    words >> kernel >> kind;
    for (std::string shape; kernel == GetParam()->name() && words >> shape;) {
      const std::string name = fmt::format("{}-{}-{}", kernel, kind, shape);
      if (!names.contains(name)) lost.push_back(name);
    }
  }
  EXPECT_THAT(lost, IsEmpty());
}

TEST_P(PlanOfEach, HasTheCoveringCasesOfEachLevelInTheNext) {
  for (const auto& [lower, higher] :
       {std::pair(Level::quick, Level::standard), {Level::standard, Level::thorough}}) {
    const std::set<std::string> names = names_of(at_level(GetParam()->name(), higher));
    for (const PlannedCase& planned : plan(at_level(GetParam()->name(), lower))) {
      EXPECT_TRUE(!planned.is_covering || names.contains(planned.name)) << planned.name;
    }
  }
}

TEST_P(PlanOfEach, StaysWithinWhatTheKernelSupports) {
  Random random(1);
  Request request = at_level(GetParam()->name(), Level::standard);
  const std::vector<Dimension>& dimensions = GetParam()->signature().dimensions;
  for (const Dimension& dimension : dimensions) {
    const int64_t step = dimension.production > 512 ? one_of(random, {16, 48, 128}) : 2;
    if (!dimension.is_batch) request.supports.dimensions[dimension.name] = {step, 2 * step, 5000};
  }
  const auto expect_within = [&](const Shape& shape, const std::string& name) {
    EXPECT_EQ(fit_shape(shape, GetParam()->dimensions(), request.supports), shape) << name;
  };
  for (const PlannedCase& planned : plan(request)) {
    expect_within(planned.shape, planned.name);
    const bool is_small = GetParam()->signature().work(planned.shape) < 1e8 &&
                          planned.shape[0] * planned.shape[1] < 1 << 16;
    if (is_small && random.below(20) == 0) {
      expect_within(GetParam()->lengths(planned.make()), planned.name);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Covering, PlanOfEach, ::testing::ValuesIn(all_operations()),
                         operation_name);

}  // namespace
}  // namespace fp8check::testing::covering_test
