// JUnit, the job summary and known failures.
#include <fmt/format.h>

#include <cstdlib>

#include "io/text.h"
#include "report/files.h"
#include "report/known_failures.h"
#include "tools/command.h"

namespace fp8check::testing::reports_test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

Report report_of(const std::vector<std::pair<std::string, Status>>& cases) {
  Report report;
  for (const auto& [name, status] : cases) {
    Verdict& verdict = report.cases.emplace_back();
    verdict.name = name;
    verdict.kernel = "blockscale";
    verdict.arch = "gfx950";
    verdict.status = status;
  }
  return report;
}

Status status_with(const std::string& known, Report report, bool whole = true) {
  KnownFailures(known, "known.txt").apply(report, whole);
  return report.status();
}

TEST_F(Command, ReportsRecordVersionsAndSeed) {
  expect_status(1,
                fmt::format("{} --seed 7 --json {} --junit {} --summary {}", three_cases("wrong"),
                            path("r.json"), path("r.xml"), written("s.md", "# Earlier\n")));
  const Report report = report_in("r.json");
  EXPECT_EQ(report.seed, 7);
  EXPECT_EQ(report.versions.at("compiler"), "1.0");
  EXPECT_THAT(read_text(path("r.xml")),
              AllOf(HasSubstr(R"(tests="3" failures="1" errors="0")"),
                    HasSubstr(R"(<property name="seed" value="7"/>)"),
                    HasSubstr(R"(<property name="version.compiler" value="1.0"/>)"),
                    HasSubstr(R"(<property name="version.fp8check" value=")" + version()),
                    HasSubstr("1 of 80 elements wrong")));
  EXPECT_THAT(read_text(path("s.md")),
              AllOf(::testing::StartsWith("# Earlier\n"), HasSubstr("## fp8check: FAIL"),
                    HasSubstr("| fail | <code>blockscale-realistic-5x16x256</code> |")));
}

TEST_F(Command, WritesGitHubsJobSummaryUnasked) {
  const std::string verify = "verify " + saved(right_case());
  EXPECT_EQ(finish(start(verify, "export GITHUB_STEP_SUMMARY=" + path("s.md"))), 0);
  EXPECT_THAT(read_text(path("s.md")), HasSubstr("## fp8check: PASS"));
  EXPECT_EQ(finish(start(verify, "export GITHUB_STEP_SUMMARY=" + path("none/s.md"))), 0);
  EXPECT_THAT(read_text(path("log")), HasSubstr("no job summary"));
}

TEST(Junit, NamesTheDeviceAndTheRow) {
  Report report = report_of({{"row", Status::pass}});
  report.device = "AMD Instinct MI355X";
  report.cases[0].row = {"tuned.csv", 17, "ck_tile"};
  EXPECT_THAT(to_junit(report), AllOf(HasSubstr(R"(name="device" value="AMD Instinct MI355X")"),
                                      HasSubstr(R"(file="tuned.csv" line="17")")));
}

TEST(Junit, IsNoPassWhenNothingWasJudged) {
  for (const Report& report : {report_of({}), report_of({{"a", Status::skipped}}),
                               report_of({{"a", Status::pass}, {"b", Status::not_run}})}) {
    EXPECT_THAT(to_junit(report), HasSubstr(R"(errors="1")"));
  }
}

TEST(Markdown, StaysWithinGitHubsMegabyte) {
  Report report = report_of({5000, {std::string(3000, '<'), Status::fail}});
  for (Verdict& verdict : report.cases) verdict.notes = {std::string(3000, '&')};
  const std::string summary = to_markdown(report);
  EXPECT_LT(summary.size(), 1 << 20);
  EXPECT_THAT(summary, HasSubstr("And 4950 more"));
}

TEST(UsersText, StaysText) {
  const std::string text =
      "\n::error::x\r\x1b[2J]]><b a=\"&\">|`[l](u)\xff\xe2\x80\xae##[group]\n# h";
  Report report = report_of({{text, Status::fail}, {text, Status::not_run}, {text, Status::pass}});
  report.subject = report.device = text;
  report.warnings = {text};
  report.versions[text] = text;
  for (Verdict& verdict : report.cases) {
    verdict.kernel = verdict.picked = verdict.repeat = verdict.where = text;
    verdict.notes = {text};
    verdict.row = {text, 1, text};
  }
  const std::string markdown = to_markdown(report);
  for (const std::string& shown :
       {report.to_text(), report.to_text(true), to_junit(report), markdown}) {
    for (const char* raw : {"\n::", "\r", "\x1b", "\xff", "\xe2\x80\xae", "##[", "\n# h"}) {
      EXPECT_THAT(shown, Not(HasSubstr(raw)));
    }
  }
  // The summary holds the terminal's report, as an indented block.
  const size_t block = markdown.find("\n\n    ");
  const size_t end = markdown.find("\n\n<details>");
  const std::string around = markdown.substr(0, block) + markdown.substr(end);
  for (const std::string& marked_up : {to_junit(report), around}) {
    for (const char* raw : {"]]>", "<b ", "\"&\""}) EXPECT_THAT(marked_up, Not(HasSubstr(raw)));
    EXPECT_THAT(marked_up, HasSubstr("&#60;b a=&#34;&#38;&#34;&#62;"));
  }
  EXPECT_THAT(around, AllOf(Not(HasSubstr("`")), Not(HasSubstr("[l]"))));
  EXPECT_THAT(markdown.substr(block, end - block), Not(::testing::ContainsRegex("\n[^ \n]")));
  EXPECT_EQ(printable("größe 行列"), "größe 行列");
}

TEST_F(Command, ShowsAFilesTextAsText) {
  Case made = right_case();
  made.keys["out_dtype"] = "\x1b]0;title\a\npass";
  expect_refusal("verify " + saved(made), R"(\x1b]0;title\x07\x0apass)");
}

TEST_F(Command, AKnownFailureComplainsOnceItPasses) {
  const std::string known =
      fmt::format("--junit {} --known-failures {}", path("r.xml"),
                  written("known.txt", "\xEF\xBB\xBFversion 1\r\n\r\n*-5x16x256  # the tail\r\n"));
  EXPECT_THAT(expect_status(0, three_cases("wrong") + known), HasSubstr("Known to fail: 1 of 3"));
  EXPECT_THAT(read_text(path("r.xml")), HasSubstr(R"(<skipped message="known failure: )"));

  // A pattern's failure may be among the cases that --case leaves out; a name's may not.
  const std::string named =
      "--known-failures " + written("named.txt", "blockscale-realistic-5x16x256\n");
  expect_status(0, three_cases("") + known);
  EXPECT_THAT(expect_status(1, three_cases("") + named),
              AllOf(HasSubstr("NOW PASSES"), HasSubstr("named.txt:1")));
  expect_refusal(three_cases("") + "--known-failures " + path("none"), "none");
}

TEST(KnownFailures, ExcuseOnlyWhatTheyName) {
  Report report = report_of({{"m1", Status::pass}, {"m2", Status::fail}, {"n1", Status::pass}});
  report.cases[1].diagnosis = {"tail-scale"};
  report.cases[1].row = {"tuned.csv", 2, "ck<1>[x]"};
  for (const char* entry : {"m2", "m?", "*2", "ck<1>[x]", "m2 arch=MI355X", "m2 fault=tail-scale",
                            "m2\nn1 flaky", "m2\nn1 arch=h100"}) {
    EXPECT_EQ(status_with(entry, report), Status::pass) << entry;
  }
  for (const char* entry :
       {"", "m", "m22", "# m2", "m2 arch=h100", "m2 fault=out-of-bounds", "m2\nn1", "m2\nn*"}) {
    EXPECT_EQ(status_with(entry, report), Status::fail) << entry;
  }
  EXPECT_EQ(status_with("m2\nn*", report, false), Status::pass);
  EXPECT_EQ(status_with("*", report_of({{"a", Status::not_run}})), Status::not_run);
  KnownFailures("m2\ngone", "known.txt").apply(report, true);
  EXPECT_THAT(report.warnings, ::testing::ElementsAre(HasSubstr("known.txt:2: gone")));
}

TEST(KnownFailures, RefuseABadLineByItsNumber) {
  for (const auto& [text, cause] : {std::pair("a\nb because", "k:2: 'because' is none of"),
                                    {"version 2", "k:1: this release reads `version 1`"},
                                    {"a\n<<<<<<< HEAD", "k:2: a merge-conflict marker"},
                                    {"a arch=gfx905", "gfx950"}}) {
    EXPECT_THAT([line = text] { return KnownFailures(line, "k"); },
                ThrowsMessage<Error>(HasSubstr(cause)));
  }
}

// A limit on the size of files stands for the disk.
TEST_F(Command, AFullDiskLeavesEarlierReportsWhole) {
  fs::create_directory(path("out"));
  const std::string reports = fmt::format("--json {} --junit {} --summary {}", path("out/r.json"),
                                          path("out/r.xml"), path("out/s.md"));
  const auto contents = [&] {
    Keys all;
    for (const auto& file : fs::directory_iterator(path("out"))) all[file.path()] = read_text(file);
    return all;
  };
  Case wrong = right_case();
  const std::string verify = fmt::format("verify {} {}", saved(wrong), reports);
  expect_status(0, verify);
  const Keys before = contents();
  wrong.tensors["out"] = Tensor(Dtype::bf16, {3, 130});
  save_case(wrong, path("case.safetensors"));
  EXPECT_EQ(finish(start(verify, "ulimit -f 2")), 2);
  EXPECT_EQ(contents(), before);
  EXPECT_THAT(expect_status(2, "verify --junit /dev/full " + saved(wrong)),
              AllOf(HasSubstr("No space left"), HasSubstr("FAIL")));
}

}  // namespace
}  // namespace fp8check::testing::reports_test
