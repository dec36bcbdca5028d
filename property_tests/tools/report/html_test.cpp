#include <gmock/gmock.h>

#include <regex>
#include <set>

#include "report/files.h"
#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::html_test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Rows 16 and 17 of 40, from column 32 of 70 on, are NaN.
Case with_a_wrong_patch() {
  Case made =
      reference(case_of_kind(request_for("blockscale", "sm_90", {"40x70x256"}), "realistic"));
  for (const int64_t row : {16, 17}) {
    for (int64_t column = 32; column < 70; ++column) {
      made.tensors.at("out").set_code(row * 70 + column, 0x7FC0);
    }
  }
  return made;
}

TEST(Html, ShowsWhereACaseIsWrongAndByHowMuch) {
  const TempDir folder;
  save_case(with_a_wrong_patch(), folder / "patch.safetensors");
  const Finished finished = run_fp8check("verify " + (folder / "patch.safetensors").string() +
                                         " --html " + (folder / "page.html").string());
  EXPECT_EQ(finished.status, 1) << finished.err;
  const std::string page = read_text(folder / "page.html");
  EXPECT_THAT(page, HasSubstr("<title>fp8check: FAIL</title>"));
  EXPECT_THAT(page, HasSubstr(R"(d="M32 16.5h38M32 17.5h38")"));
  EXPECT_THAT(page, HasSubstr("tiles of 16×16"));
  EXPECT_THAT(page, HasSubstr("<title>76</title>"));  // the histogram's bar of NaNs
}

TEST(Html, EndsARunOfWrongCellsAtTheEndOfItsRow) {
  const ErrorMap map{"out", {3, 5}, 2, 2, {false, true, true, true, false, false}};
  EXPECT_THAT(draw_error_map(map), HasSubstr(R"(d="M1 0.5h2M0 1.5h1")"));
  EXPECT_THAT(draw_error_map(map), HasSubstr("A cell of 2×2"));
}

TEST(Html, KeepsUsersTextAsTextAndLoadsNothing) {
  const std::string text = "\"'></pre></title><script src=//x>&lt;<img src=x>\x1b\xff";
  Verdict verdict = verify(with_a_wrong_patch());
  for (std::string* field : {&verdict.name, &verdict.kernel, &verdict.arch, &verdict.schedule,
                             &verdict.repeat, &verdict.where, &verdict.shrunk, &verdict.picked,
                             &verdict.maps.at(0).tensor, &verdict.worst.at(0).tensor}) {
    *field = text;
  }
  verdict.notes = verdict.diagnosis = {text};
  verdict.row = TableRow{text, 1, text};
  Report report{text, text, 1, {verdict, verdict, verdict}, {{text, text}}, {text}, {}};
  report.cases[1].known = text;
  report.cases[2].status = Status::skipped;

  const std::string page = to_html(report);
  EXPECT_THAT(page, HasSubstr("script src=//x"));
  for (const char* markup :
       {"<script", "<img", "></pre></title>", "&lt;<", "\x1b", "\xff", "url("}) {
    EXPECT_THAT(page, Not(HasSubstr(markup)));
  }
  EXPECT_FALSE(std::regex_search(page, std::regex("<[^>]*(src=|href=\"[^#])")));
}

}  // namespace
}  // namespace fp8check::testing::html_test
