// The short text report: a pass in six lines, and a failure by its faults.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <sstream>

#include "faults/advice.h"
#include "faults/diagnosis.h"
#include "judge/comparison.h"
#include "report/files.h"
#include "tools/command.h"
#include "tools/each_operation.h"

namespace fp8check::testing::text_test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Le;
using ::testing::Not;
using ::testing::SizeIs;
using ::testing::StartsWith;

Names lines_in(const std::string& text, std::string_view start = "") {
  Names lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(start)) lines.push_back(line);
  }
  return lines;
}

void expect_short_pass(const Report& report) {
  const Names lines = lines_in(report.to_text());
  EXPECT_THAT(lines, AllOf(SizeIs(Le(6)), Each(SizeIs(Le(120))))) << report.to_text();
  EXPECT_THAT(lines.back(), StartsWith("PASS: "));
}

using ShortPass = OnEachOperation;

TEST_P(ShortPass, FitsSixLinesWithAndWithoutAModelOfTheArch) {
  for (const char* arch : {"sm_90", "gfx950"}) {
    Request request = small_request();
    request.arch = arch;
    Subject subject = Subject::backend("emulated", arch);
    const Report report = check(request, subject);
    expect_short_pass(report);
    EXPECT_THAT(report.to_text(), AllOf(HasSubstr("\nscope: level quick; "),
                                        HasSubstr("\ncontract: "), HasSubstr("emulated")));
    for (const char* noise : {"stand-in", "matrix unit", "a wide one", "13-bit", " 0 multiply"}) {
      EXPECT_THAT(report.to_text() + report.to_text(true), Not(HasSubstr(noise)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, ShortPass, ::testing::ValuesIn(all_operations()), operation_name);

// Adds `count` cases, each larger than the one before. Returns the last.
Verdict& add_cases(Report& report, int count, Status status, const Names& confirmed = {},
                   const Names& suspected = {}) {
  for (int i = 0; i < count; ++i) {
    Verdict& verdict = report.cases.emplace_back();
    verdict.name = fmt::format("case-{}", report.cases.size());
    verdict.kernel = "blockscale";
    verdict.arch = "gfx950";
    verdict.status = status;
    verdict.method = Method::exact;
    verdict.shape = {std::ssize(report.cases) + 1, 8, 256};
    verdict.elements = 64;
    verdict.wrong = status == Status::fail ? 8 : 0;
    verdict.confirmed = confirmed;
    verdict.diagnosis = confirmed.empty() ? suspected : confirmed;
    verdict.repeat = "fp8check --case " + verdict.name;
  }
  return report.cases.back();
}

TEST(Text, APassShowsAllThatWasNotTestedAndEveryWarning) {
  Report report;
  report.scope.level = "quick";
  report.scope.contract = {{"out_dtype", {"bf16"}}};
  Verdict& bounded = add_cases(report, 600, Status::pass);
  bounded.method = Method::bound;
  bounded.limit_used = 0.41;
  bounded.passing_gain = 0.02;
  bounded.unit = kBothStandIns;
  bounded.refused = {{"strided", "it needs contiguous rows"}};
  EXPECT_THAT(
      lines_in(report.to_text()),
      ElementsAre("600 cases passed: 599 bit for bit, 1 within error bounds (the worst uses 41%; "
                  "outputs over 2% too large would fail).",
                  "gfx950's MFMA rounding is not public, so the emulation ran with both a "
                  "low-precision and an exact accumulator.",
                  StartsWith("scope: "), StartsWith("contract: "),
                  "not tested: gaps between rows in 1 case (refused): it needs contiguous rows",
                  StartsWith("PASS: ")));

  add_cases(report, 1, Status::skipped).notes = {std::string(300, 'x')};
  report.scope.left_out = {"blockscale-positions-4096x4096x4096"};
  expect_short_pass(report);
  EXPECT_THAT(report.to_text(), HasSubstr("not tested: 1 skipped case; gaps between rows in 1 case "
                                          "(refused); 1 case too large for this run\n"));
  EXPECT_THAT(report.to_text(true),
              AllOf(HasSubstr(std::string(300, 'x')), HasSubstr("it needs contiguous rows")));
  for (const char letter : std::string("abcdefghij")) {
    report.scope.contract[std::string(20, letter)] = {"1"};
    report.scope.declared.insert(std::string(20, letter));
  }
  expect_short_pass(report);
  EXPECT_THAT(report.to_text(), HasSubstr("ccc=1, and 7 more in --verbose\n"));
  report.warnings = {"one", "two"};
  EXPECT_THAT(report.to_text(), StartsWith("warning: one\nwarning: two\n"));
}

TEST(Text, AFailureOpensWithItsDistinctFaults) {
  Report report;
  add_cases(report, 30, Status::fail, {}, {"scale-layout", "tail-scale"});
  add_cases(report, 100, Status::fail, {"tail-scale"}).shrunk = "small.safetensors";
  add_cases(report, 40, Status::fail, {"no-promotion"});
  add_cases(report, 195, Status::fail);
  add_cases(report, 4, Status::fail, {}, {"truncation"});
  add_cases(report, 1, Status::fail, {}, {"flaky-tile"});
  add_cases(report, 5, Status::fail, {}, {"all-zero"});
  add_cases(report, 1, Status::fail, {"tail-scale", "out-of-bounds"});
  const std::string text = report.to_text();
  EXPECT_THAT(text, StartsWith("FAIL tail-scale in 101 cases, and probably 30 more: the last, "));
  EXPECT_THAT(lines_in(text, "FAIL"),
              ElementsAre(StartsWith("FAIL tail-scale"), StartsWith("FAIL no-promotion in 40 "),
                          AllOf(StartsWith("FAIL out-of-bounds: "), HasSubstr("(see case-376)")),
                          StartsWith("FAIL: ")));
  EXPECT_THAT(lines_in(text, "  repeat: "), ElementsAre("  repeat: fp8check --case case-31",
                                                        "  repeat: fp8check --case case-131"));
  EXPECT_THAT(
      text,
      AllOf(HasSubstr("  shrunk: small.safetensors\n"), HasSubstr("or declare accumulate=fast."),
            HasSubstr("\n205 other cases failed too"), HasSubstr("4 of them may be truncation")));
  EXPECT_THAT(text, ::testing::Not(::testing::ContainsRegex("all-zero|flaky-tile")));
  EXPECT_THAT(lines_in(text), SizeIs(Le(20)));
  EXPECT_THAT(lines_in(report.to_text(true), "FAIL case-"), SizeIs(report.cases.size()));
  EXPECT_THAT(to_markdown(report), ::testing::ContainsRegex("FAIL no-promotion.*<details>"));
  EXPECT_THAT(to_html(report), HasSubstr("<pre>FAIL tail-scale in 101 cases"));
  EXPECT_THAT(to_junit(report), HasSubstr("or declare accumulate=fast."));
}

TEST(Text, CrashesAreFaultsOfTheirOwn) {
  Report report;
  add_cases(report, 9, Status::fail, {}, {"truncation"}).notes = {
      std::string(kLaterCrashNote) + " ended with: an illegal address"};
  for (int line = 10; line < 13; ++line) {
    Verdict& crashed = add_cases(report, 1, Status::fail);
    crashed.method.reset();
    crashed.wrong = 0;
    crashed.notes = {fmt::format("the function raised NameError at k.py:7: row {}", line)};
  }
  EXPECT_THAT(lines_in(report.to_text(), "FAIL "),
              ElementsAre("FAIL in 3 cases: the function raised NameError at k.py:7: row 10",
                          "FAIL case-9: a later run ended with: an illegal address",
                          StartsWith("FAIL perhaps truncation in 8 cases: ")));
}

TEST(Text, EveryKindOfFaultSaysWhatIsWrongAndWhatToDo) {
  using enum FaultKind;
  for (const FaultKind kind : {FP8CHECK_FAULT_KINDS}) {
    const auto [wrong, remedy] = advice_for(name_of(kind));
    EXPECT_FALSE(wrong.empty()) << name_of(kind);
    EXPECT_TRUE(remedy.ends_with('.')) << name_of(kind);
  }
}

TEST_F(Command, PrintsTheDetailsOnlyIfItIsVerbose) {
  const std::string verify = "verify " + saved(right_case());
  EXPECT_THAT(expect_status(0, verify),
              AllOf(HasSubstr("Reproduced by wgmma"), Not(HasSubstr("multiply-adds"))));
  EXPECT_THAT(expect_status(0, verify + " --verbose"),
              AllOf(HasSubstr("pass case (replay): 0 ULP"), HasSubstr("multiply-adds")));
}

}  // namespace
}  // namespace fp8check::testing::text_test
