// The second phase of a check, on kernels that choose their code by shape.
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <cstdio>
#include <cstring>

#include "core/contract.h"
#include "core/supports.h"
#include "io/text.h"
#include "report/conditions.h"
#include "report/files.h"
#include "run/kernel_host.h"
#include "run/shape_space.h"
#include "selftest/selftest.h"
#include "sweep/sweep.h"
#include "tools/command.h"
#include "tools/each_operation.h"

namespace fp8check::testing::paths_test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

struct Launch {
  Shape shape;
  std::string probe;
  int calls = 0;  // on this case so far
  Keys tuning;

  [[nodiscard]] int64_t m() const { return shape[0]; }
  [[nodiscard]] int64_t k() const { return shape.back(); }
};

// A right kernel that names a path for each call, and spoils its output where it is told to.
class Dispatcher final : public KernelHost {
 public:
  std::function<std::string(const Launch&)> path_of;
  std::function<bool(const Launch&)> is_wrong = [](const Launch&) { return false; };
  Names tables;

  KernelFacts facts() override { return {.versions = {}, .sources = {}, .tables = tables}; }

  std::shared_ptr<KernelHost> prepare(const Case& next) override {
    contract_ = contract_like(next, next.kernel, next.keys);
    launch_ = {find_operation(next.kernel).lengths(next), next.probe, 0, next.tuning};
    return nullptr;
  }

  fp8check_plugin plugin() override {
    fp8check_plugin own{};
    own.name = "dispatcher";
    own.context = this;
    own.run = [](void* self, const fp8check_call* call, char* message) {
      return static_cast<Dispatcher*>(self)->run(*call, message);
    };
    return own;
  }

 private:
  fp8check_status run(const fp8check_call& call, char* message) {
    ++launch_.calls;
    Case inputs = contract_;
    inputs.tensors = views_of(call).tensors;
    for (const auto& [name, right] : reference(inputs).tensors) {
      if (!is_output(name)) continue;
      Tensor out = inputs.tensors.at(name);
      for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, right.code(i));
      if (is_wrong(launch_)) out.set_value(0, std::abs(out.value(0)) < 1e30 ? 3e38 : 1);
    }
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", path_of(launch_).c_str());
    return FP8CHECK_OK;
  }

  Case contract_;
  Launch launch_;
};

class Paths : public Command {
 protected:
  Paths() {
    options_.program = "fp8check";
    options_.request = request_for("blockscale", "sm_90");
    limit({{"M", "1..256"}, {"N", "8..8"}, {"K", "384..384"}, {"strided", "false"}});
  }

  void limit(const Keys& limits) {
    options_.subject.supports = limits;
    options_.request.supports = parse_supports(limits);
  }

  Report checked() {
    return CheckRun(options_).run_check(subject_, chosen_cases(options_), run_library_tables);
  }
  Report of_the_plan_alone() {
    return CheckRun(options_).run_plan(subject_, plan(options_.request));
  }

  static Names rules_of(const Report& report) {
    Names texts;
    for (const FailureRule& rule : failure_rules(report)) texts.push_back(sentence_of(rule));
    return texts;
  }

  // The plan has no M from 151 to 154.
  void hide_a_path() {
    kernel_->path_of = [](const Launch& at) {
      return at.m() <= 150 ? "small" : at.m() <= 154 ? "rare" : "large";
    };
  }

  std::shared_ptr<Dispatcher> kernel_ = std::make_shared<Dispatcher>();
  Subject subject_{kernel_, "sm_90"};
  RunOptions options_;
};

TEST_F(Paths, FindsAPathThatThePlanMissesAndRepeatsItsFailure) {
  hide_a_path();
  kernel_->is_wrong = [&](const Launch& at) { return kernel_->path_of(at) == "rare"; };
  EXPECT_EQ(of_the_plan_alone().status(), Status::pass);
  const Report report = checked();
  EXPECT_THAT(rules_of(report), ElementsAre("only when 150 < M <= 154, and only on the path rare"));
  EXPECT_THAT(report.to_text(), HasSubstr("paths: 3 were reached, and 1 failed\n  FAIL rare: "));
  const Names names = names_in(report.cases);
  EXPECT_THAT(std::set(names.begin(), names.end()), SizeIs(names.size()));
  EXPECT_EQ(names_in(checked().cases), names);
  EXPECT_EQ(parse_report(report.to_json()).to_text(), report.to_text());

  const Verdict& last = *std::ranges::find(report.cases.rbegin(), report.cases.rend(), Status::fail,
                                           &Verdict::status);
  options_.request.shapes = {shape_text(last.shape)};
  EXPECT_EQ(last.repeat, options_.repeating_case(last.name));
  options_.only = {last.name};
  const Report again = checked();
  ASSERT_THAT(again.cases, SizeIs(1));
  EXPECT_EQ(again.cases[0].worst.at(0).expected, last.worst.at(0).expected);
}

TEST_F(Paths, GivesARarePathEveryKindOfProbeAndTheRunsForRaces) {
  hide_a_path();
  kernel_->is_wrong = [&](const Launch& at) {
    return kernel_->path_of(at) == "rare" && at.calls == 20;
  };
  const Report report = checked();
  EXPECT_THAT(likeliest_of(report), HasSubstr("flaky-tile"));
  std::map<std::string, std::set<std::string>> kinds;
  for (const Verdict& verdict : report.cases) kinds[verdict.picked].insert(verdict.probes.at(0));
  EXPECT_EQ(kinds["rare"], kinds["small"]);
  EXPECT_THAT(report.scope.follow_ups.at(0).left, IsEmpty());
}

TEST_F(Paths, KnownFailuresMayNameAPathAndDoNotStopARun) {
  hide_a_path();
  kernel_->is_wrong = [&](const Launch& at) {
    return kernel_->path_of(at) == "rare" && at.probe == "specials";
  };
  options_.fail_fast = true;
  const Report stopped = checked();
  EXPECT_FALSE(stopped.is_whole());
  EXPECT_EQ(stopped.cases.end()[-2].status, Status::fail);
  EXPECT_EQ(std::ranges::count(stopped.cases, Status::fail, &Verdict::status), 1);

  options_.known = KnownFailures("* path=rare", "known.txt");
  Report report = checked();
  options_.known.apply(report, true);
  EXPECT_EQ(report.status(), Status::pass);
  KnownFailures("*-specials-* path=small", "known.txt").apply(report, false);
  EXPECT_EQ(report.status(), Status::fail);
}

TEST_F(Paths, ClosesInOnTheThresholdOfAFailure) {
  limit({{"M", "4..4"}, {"N", "8..8"}, {"K", "1..2048"}, {"strided", "false"}});
  kernel_->path_of = [](const Launch&) { return "only"; };
  kernel_->is_wrong = [](const Launch& at) { return at.k() > 1100; };
  EXPECT_THAT(rules_of(of_the_plan_alone()), ElementsAre(HasSubstr("the least K that failed is")));
  EXPECT_THAT(rules_of(checked()), ElementsAre("only when K > 1,100"));
}

TEST_F(Paths, SpendsLittleOnASwitchByRemainderAndFindsTheThresholdBehindIt) {
  limit({{"M", "4..4"}, {"N", "8..8"}, {"K", "1..4096"}, {"strided", "false"}});
  kernel_->path_of = [](const Launch& at) {
    return at.k() % 16 != 0 ? "ragged" : at.k() <= 2992 ? "short" : "long";
  };
  const Report report = checked();
  std::set<int64_t> lengths;
  for (const Verdict& verdict : report.cases) lengths.insert(verdict.shape[2]);
  EXPECT_THAT(lengths, ::testing::IsSupersetOf({2992, 3008}));
  for (const PlannedCase& planned : plan(options_.request)) lengths.erase(planned.shape[2]);
  EXPECT_LE(lengths.size(), 20);
}

TEST_F(Paths, SharesItsBudgetAmongManyPathsAndSaysWhatItLeft) {
  kernel_->path_of = [](const Launch& at) { return fmt::format("M={}", at.m()); };
  const Report report = checked();
  const FollowUp& used = report.scope.follow_ups.at(0);
  EXPECT_EQ(report.status(), Status::pass);
  EXPECT_EQ(report.cases.size(), plan(options_.request).size() + used.cases);
  EXPECT_EQ(used.cases, used.most_cases);
  EXPECT_LE(used.elements, used.most_elements);
  EXPECT_THAT(used.left, SizeIs(2));
  std::map<std::string, int> counts;
  for (const Verdict& verdict : std::span(report.cases).last(used.cases)) {
    EXPECT_LE(++counts[verdict.picked], 4) << verdict.picked;
  }
  EXPECT_LE(std::ranges::count(report.to_text(), '\n'), 25) << report.to_text();
}

TEST_F(Paths, AreNotFollowedForChosenShapesOrAKernelThatNamesNone) {
  kernel_->path_of = [](const Launch&) { return ""; };
  EXPECT_EQ(names_in(checked().cases), names_in(plan(options_.request)));
  hide_a_path();
  options_.request.shapes = {"140x8x384", "160x8x384"};
  EXPECT_EQ(names_in(checked().cases), names_in(plan(options_.request)));
}

TEST_F(Paths, RunsOneRowForEachConfigInTheLibrarysTables) {
  limit({{"M", "1..4"}, {"N", "8..16"}, {"K", "128..128"}});
  const auto table = [&](const char* start, const char* block, const char* text) {
    return written(fmt::format("{},dtype=fp8_w8a8,block_shape=[{}].json", start, block), text);
  };
  const char* other = R"({"1": {"BLOCK_SIZE_M": 256}})";
  kernel_->tables = {
      table("N=16,K=128,device_name=NVIDIA_H100", "128,128",
            R"({"1": {"BLOCK_SIZE_M": 16}, "2": {"BLOCK_SIZE_M": 16}, "3": {"BLOCK_SIZE_M": 64},
                "4096": {"BLOCK_SIZE_M": 128}})"),
      table("N=8,K=128,device_name=NVIDIA_H100", "128,128", R"({"2": {"BLOCK_SIZE_M": 64}})"),
      table("N=16,K=128,device_name=AMD_Instinct_MI300X", "128,128", other),
      table("N=16,K=128,device_name=NVIDIA_H100", "64,64", other),
      table("N=24,K=128,device_name=NVIDIA_H100", "128,128", "{")};
  kernel_->path_of = [](const Launch& at) {
    return at.tuning.empty() ? "" : at.tuning.at("kernelName");
  };
  kernel_->is_wrong = [](const Launch& at) {
    return !at.tuning.empty() && at.tuning.at("BLOCK_SIZE_M") == "64";
  };
  const Report report = checked();
  Names rows;
  for (const Verdict& verdict : report.cases) {
    if (verdict.row) rows.push_back(fmt::format("{} {}", name_of(verdict.status), verdict.name));
  }
  EXPECT_THAT(rows, ElementsAre("fail vllm-M=2-2x8x128", "pass vllm-M=1-1x16x128"));
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("N=24")));
  EXPECT_THAT(report.scope.follow_ups.back().left.at("configs that could not be run"), SizeIs(1));
  EXPECT_THAT(report.to_text(), HasSubstr("repeat: fp8check sweep '" + kernel_->tables[1]));

  kernel_->is_wrong = [](const Launch&) { return false; };
  EXPECT_EQ(checked().status(), Status::pass);
}

TEST_F(Paths, ListShowsThePlanAndFailFastStopsAtANewFailure) {
  const std::string listed =
      expect_status(0, "--kernel blockscale --arch gfx950 --level quick --list --plugin absent.so");
  EXPECT_THAT(listed, HasSubstr("blockscale-positions-35x264x672: M 35, N 264, K 672\n"));
  EXPECT_EQ(std::ranges::count(listed, '\n'), plan(request_for("blockscale", "gfx950")).size() + 1);

  const std::string run = three_cases("wrong") + "--fail-fast --json " + path("r.json");
  EXPECT_THAT(expect_status(1, run), HasSubstr("stopped at its first failure"));
  EXPECT_THAT(names_in(report_in("r.json").cases),
              ElementsAre(HasSubstr("-4x"), HasSubstr("-5x"), "unfinished"));
  EXPECT_THAT(expect_status(0, run + " --known-failures " + written("known.txt", "*-5x*")),
              Not(HasSubstr("stopped")));
}

using ShapesBetween = OnEachOperation;

TEST_P(ShapesBetween, ArePlannedAndNoLargerThanTheirEnds) {
  Request request = request_for(GetParam()->name(), "sm_90");
  const ShapeSpace space(request);
  const std::vector<PlannedCase> cases = plan(request);
  Random random(1);
  for (int round = 0; round < 3; ++round) {
    Shape from = cases[random.below(std::ssize(cases))].shape;
    Shape to = cases[random.below(std::ssize(cases))].shape;
    if (from.size() != to.size()) continue;
    const double most = std::max(space.size().largest(from), space.size().largest(to));
    int steps = 0;
    while (const std::optional<Shape> middle = space.between(from, to)) {
      ASSERT_LT(++steps, 40);
      EXPECT_LE(space.size().largest(*middle), most);
      request.shapes = {shape_text(*middle)};
      std::vector<Shape> shapes;
      for (const PlannedCase& planned : plan(request)) shapes.push_back(planned.shape);
      EXPECT_THAT(shapes, Contains(*middle));
      (random.below(2) == 0 ? from : to) = *middle;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, ShapesBetween, ::testing::ValuesIn(all_operations()), operation_name);

}  // namespace
}  // namespace fp8check::testing::paths_test
