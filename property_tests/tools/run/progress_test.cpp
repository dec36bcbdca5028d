#include "run/progress.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::progress_test {
namespace {

TEST(Progress, ALogGetsAPlainLineEveryHalfMinute) {
  const TempDir folder;
  const int log = open((folder / "log").c_str(), O_WRONLY | O_CREAT, 0600);
  Progress::Clock::time_point now;
  {
    Progress progress(log, [&] { return now; });
    Report so_far;
    for (int i = 0; i < 7; ++i, now += std::chrono::seconds(11)) {
      progress.observe(so_far, 7, "case\n" + std::to_string(i));
      so_far.cases.emplace_back().status = i == 4 ? Status::fail : Status::pass;
      progress.observe(so_far, 7, "");
    }
  }
  close(log);
  EXPECT_EQ(read_text(folder / "log"),
            "fp8check: 3 of 7 done after 33 s; now at case\\x0a3\n"
            "fp8check: 6 of 7 done after 66 s, and 1 failed; now at case\\x0a6\n");
}

}  // namespace
}  // namespace fp8check::testing::progress_test
