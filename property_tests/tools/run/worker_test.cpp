// Kernels that crash or hang, and runs that are interrupted.
#include <fmt/format.h>

#include <csignal>

#include "report/files.h"
#include "tools/command.h"

namespace fp8check::testing::worker_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Unruly : public Command {
 protected:
  [[nodiscard]] std::vector<Status> statuses() const {
    std::vector<Status> all;
    for (const Verdict& verdict : report_in("r.json").cases) all.push_back(verdict.status);
    return all;
  }

  // Starts a run, and waits until its second case hangs. Sets `worker_`.
  pid_t start_hanging() {
    const pid_t id = start(
        fmt::format("{} --json {} --junit {}", three_cases("hang"), path("r.json"), path("r.xml")));
    worker_ = 0;
    EXPECT_TRUE(eventually([&] {
      const std::string log = read_text(path("log"));
      if (log.ends_with('\n')) worker_ = std::stoi(log.substr(log.rfind(' ')));
      return worker_ != 0;
    }));
    return id;
  }

  // An orphan stays a zombie where nothing reaps it.
  [[nodiscard]] bool worker_has_ended() const {
    const std::string state = read_text(fmt::format("/proc/{}/stat", worker_));
    return state.empty() || state.find(") Z ") != std::string::npos;
  }

 private:
  pid_t worker_ = 0;
};

TEST_F(Unruly, PassesWhenItBehaves) {
  expect_status(0, three_cases("") + "--json " + path("r.json"));
  EXPECT_THAT(statuses(), ElementsAre(Status::pass, Status::pass, Status::pass));
}

TEST_F(Unruly, CostsOneCase) {
  for (const auto& [mischief, note] : {std::pair("abort", "crashed, or ended its process (Abort"),
                                       {"exit", "crashed, or ended its process (exit status 0)"},
                                       {"ruin", "an illegal memory access"},
                                       {"hang", "timed out after 2 s"}}) {
    SCOPED_TRACE(mischief);
    const std::string said =
        expect_status(1, three_cases(mischief) + "--timeout 2 --json " + path("r.json"));
    EXPECT_THAT(said, HasSubstr(note));
    EXPECT_THAT(statuses(), ElementsAre(Status::pass, Status::fail, Status::pass));
  }
}

TEST_F(Unruly, CannotReadPastAnInput) {
  const std::string said = expect_status(1, three_cases("over-read") + "--json " + path("r.json"));
  EXPECT_THAT(statuses(), ElementsAre(Status::pass, Status::fail, Status::pass));
  EXPECT_THAT(report_in("r.json").cases.at(1).diagnosis, ElementsAre("out-of-bounds"));
#ifndef __SANITIZE_ADDRESS__  // which takes the signal itself
  EXPECT_THAT(said, HasSubstr("0 bytes past the end of 'a'"));
#endif
}

TEST_F(Unruly, PrintsNothingIntoAReport) {
  const Finished finished = run_fp8check(three_cases("abort") + "--json -");
  EXPECT_THAT(finished.err, HasSubstr("misbehaving"));

  EXPECT_EQ(parse_report(finished.out).status(), Status::fail);
}

TEST_F(Unruly, AnInterruptedRunKeepsItsVerdicts) {
  for (const int signal : {SIGINT, SIGTERM}) {
    std::filesystem::remove(path("log"));
    const pid_t id = start_hanging();
    kill(id, signal);
    EXPECT_EQ(finish(id), -signal);
    EXPECT_THAT(statuses(), ElementsAre(Status::pass, Status::not_run));
    EXPECT_THAT(read_text(path("log")),
                HasSubstr("it had done 1 of 3 cases, and was at blockscale-realistic-5x16x256"));
    EXPECT_THAT(read_text(path("r.xml")), HasSubstr(R"(tests="2" failures="0" errors="1")"));
    EXPECT_TRUE(eventually([&] { return worker_has_ended(); }));
  }
}

TEST_F(Unruly, AKilledRunLeavesItsVerdictsInPlaceOfAnOlderPass) {
  expect_status(0, three_cases("") + "--json " + path("r.json"));
  const pid_t id = start_hanging();
  EXPECT_TRUE(eventually([&] { return statuses().size() == 2; }));
  kill(id, SIGKILL);
  EXPECT_EQ(finish(id), -SIGKILL);
  EXPECT_THAT(statuses(), ElementsAre(Status::pass, Status::not_run));
  EXPECT_TRUE(eventually([&] { return worker_has_ended(); }));
}

TEST_F(Command, TimesOutAnEmulatedKernel) {
  const std::string name = "blockscale-realistic-256x256x1024";
  EXPECT_THAT(expect_status(1,
                            "--kernel blockscale --arch sm_90 --backend emulated --timeout 0.001 "
                            "--shape 256x256x1024 --case " +
                                name),
              HasSubstr("timed out after 0.001 s"));
}

}  // namespace
}  // namespace fp8check::testing::worker_test
