// What a report says of when a kernel fails, and of what it reached. The verdicts are made up.
#include "report/conditions.h"

#include <gmock/gmock.h>

#include "core/contract.h"
#include "report/coverage.h"
#include "report/files.h"
#include "tools/subjects.h"

namespace fp8check::testing::conditions_test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using Fails = std::function<bool(const Shape&)>;

void add(Report& report, const Shape& shape, const std::string& probe, bool fails,
         const std::string& kernel = "blockscale") {
  Verdict& verdict = report.cases.emplace_back();
  verdict.name = kernel + '-' + probe + '-' + shape_text(shape);
  verdict.kernel = kernel;
  verdict.shape = shape;
  verdict.probes = {probe};
  verdict.method = Method::exact;
  verdict.status = fails ? Status::fail : Status::pass;
  verdict.elements = shape[0] * shape[1];
  verdict.wrong = fails ? verdict.elements : 0;
}

// At each shape, one kind of probe sees the fault, and one is blind to it.
Report where(const Fails& fails) {
  Report report;
  for (const int64_t m : {1, 2, 7, 16, 17, 64, 96, 97, 100, 101, 2048}) {
    for (const int64_t n : {8, 64, 128, 129, 256, 384}) {
      for (const int64_t k : {31, 130, 512, 1024, 1025, 2048, 4096, 5000}) {
        add(report, {m, n, k}, "positions", fails({m, n, k}));
        add(report, {m, n, k + 1}, "ties", false);
      }
    }
  }
  return report;
}

Names rules_of(const Report& report) {
  Names texts;
  for (const FailureRule& rule : failure_rules(report)) texts.push_back(sentence_of(rule));
  return texts;
}

TEST(FailureRules, AreTheSimplestThatFit) {
  const std::vector<std::pair<std::string, Fails>> known{
      {"K > 1,024", [](const Shape& at) { return at[2] > 1024; }},
      {"K > 2,048 (the least K that failed is 4,096)",
       [](const Shape& at) { return at[2] > 3000; }},
      {"M < 64 (the greatest M that failed is 17)", [](const Shape& at) { return at[0] < 32; }},
      {"M = 1", [](const Shape& at) { return at[0] == 1; }},
      {"96 < M <= 100", [](const Shape& at) { return at[0] > 96 && at[0] <= 100; }},
      {"K is odd", [](const Shape& at) { return at[2] % 2 == 1; }},
      {"N is no power of two", [](const Shape& at) { return at[1] == 129 || at[1] == 384; }},
      {"M <= 16 and N is no multiple of 128",
       [](const Shape& at) { return at[0] <= 16 && at[1] % 128 != 0; }},
      {"K > 1,024, or when M = 1", [](const Shape& at) { return at[0] == 1 || at[2] > 1024; }}};
  for (const auto& [text, fails] : known) {
    EXPECT_THAT(rules_of(where(fails)), ElementsAre("only when " + text));
  }
}

TEST(FailureRules, NameARatioOfHeads) {
  Report report;
  for (const int64_t kv_heads : {1, 2, 3, 4, 8, 16}) {
    for (const int64_t ratio : {1, 2, 4, 8, 9, 16}) {
      add(report, {2, 1, 64, kv_heads * ratio, kv_heads, 128}, "lookup", ratio > 8, "attention");
    }
  }
  EXPECT_THAT(rules_of(report), ElementsAre("only when Hq/Hkv > 8"));
}

TEST(FailureRules, SayNothingThatTheCasesDoNotSupport) {
  EXPECT_THAT(rules_of(where([](const Shape&) { return true; })), IsEmpty());
  Random random(1);
  for (const int64_t odds : {2, 10, 100, 200, 200, 200, 400, 400}) {
    EXPECT_THAT(rules_of(where([&](const Shape&) { return random.below(odds) == 0; })), IsEmpty());
  }
  Report few;
  for (const int64_t m : {4, 5, 6}) add(few, {m, 16, 256}, "positions", m == 6);
  EXPECT_THAT(rules_of(few), IsEmpty());
}

TEST(FailureRules, TellFaultsApart) {
  Report report = where([](const Shape& at) { return at[2] > 1024; });
  for (Verdict& verdict : report.cases) {
    if (verdict.probes[0] == "ties") verdict.status = Status::fail;
    if (verdict.status != Status::fail) continue;
    verdict.confirmed = {verdict.probes[0] == "ties" ? "truncation" : "tail-scale"};
  }
  EXPECT_THAT(rules_of(report), ElementsAre("with tail-scale (264 cases) only when K > 1,024"));
}

TEST(FailureRules, NameOnlyTheSettingsThatTellConfigsApart) {
  Report report = where([](const Shape&) { return true; });
  for (Verdict& verdict : report.cases) {
    const bool failed = verdict.status == Status::fail;
    verdict.paths = {{"gemm(BM=64 BK=128 EVEN)", false},
                     {"gemm(BM=128 BK=128 EVEN)", false},
                     {"gemm(BM=64 BK=256 EVEN)", failed},
                     {"gemm(BM=128 BK=256 EVEN)", failed}};
  }
  EXPECT_THAT(rules_of(report), ElementsAre("only in config BK=256"));
  EXPECT_THAT(report.to_json(), HasSubstr(R"("when": "only in config BK=256")"));
}

TEST(Reach, ALargeReportStaysShortAndMapsItsFailures) {
  Report report = where([](const Shape& at) { return at[2] > 1024; });
  for (Verdict& verdict : report.cases) verdict.paths = {{"<b>" + shape_text(verdict.shape)}};
  report.scope.left_out = {"blockscale-codes-a-16384x128x384-2", "mxfp8-positions-2x4096x384"};
  const std::string text = report.to_text();
  EXPECT_LE(std::ranges::count(text, '\n'), 45);
  EXPECT_THAT(text, HasSubstr("\n  It fails only when K > 1,024.\n"));
  EXPECT_THAT(report.to_text(true),
              AllOf(HasSubstr("\nfails only when K > 1,024\n"),
                    HasSubstr("left out: 2 planned cases too large for this run, from "
                              "2x4096x384, 16384x128x384 up")));
  EXPECT_EQ(parse_report(report.to_json()).to_text(), text);
  EXPECT_THAT(to_html(report),
              AllOf(HasSubstr(R"(class="good" title="M 1, K 17-32: 12 passed, 0 failed)"),
                    HasSubstr(R"(class="mixed" title="M 1, K 4097-8192: 12 passed, 6 failed)"),
                    Not(HasSubstr("<b>1x"))));
}

TEST(Reach, ACaseThatZerosWouldPassMakesUpForNoRefusal) {
  Report report;
  add(report, {4, 16, 256}, "positions", false);
  add(report, {1, 1, 1}, "specials", false);
  report.cases[1].status = Status::skipped;
  report.cases.push_back(report.cases[1]);
  report.cases[2].probes.clear();
  report.cases[2].refused = {{"specials", "it takes no NaN"}};
  add_gaps(report);
  EXPECT_EQ(report.status(), Status::not_run);
}

}  // namespace
}  // namespace fp8check::testing::conditions_test
