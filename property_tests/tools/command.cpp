#include "tools/command.h"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>

#include "io/file.h"
#include "report/files.h"

namespace fp8check::testing {

Command::~Command() { unsetenv("MISCHIEF"); }

std::string Command::saved(const Case& made, const std::string& name) const {
  save_case(made, path(name + ".safetensors"));
  return path(name + ".safetensors");
}

std::string Command::written(const std::string& name, const std::string& text) const {
  write_file(path(name), {text});
  return path(name);
}

Report Command::report_in(const std::string& name) const {
  return parse_report(read_text(path(name)));
}

Case Command::right_case() {
  return reference(case_of_kind(request_for("blockscale", "sm_90", {"3x130x400"}), "realistic"));
}

std::string Command::expect_status(int status, const std::string& arguments) {
  const Finished finished = run_fp8check(arguments);
  EXPECT_EQ(finished.status, status) << arguments << '\n' << finished.out << finished.err;
  return finished.out + finished.err;
}

void Command::expect_refusal(const std::string& arguments, const std::string& cause) {
  const std::string said = expect_status(2, arguments);
  EXPECT_THAT(said, ::testing::HasSubstr(cause));
  EXPECT_EQ(std::ranges::count(said, '\n'), 1) << said;
}

std::string Command::unruly(const char* mischief) {
  setenv("MISCHIEF", mischief, 1);
  return fmt::format(" --plugin '{}' --failures '' ", (build_dir() / "libunruly.so").string());
}

std::string Command::three_cases(const char* mischief) {
  std::string arguments = "--kernel blockscale --arch cpu" + unruly(mischief);
  for (const int m : {4, 5, 6}) {
    arguments += fmt::format("--shape {0}x16x256 --case blockscale-realistic-{0}x16x256 ", m);
  }
  return arguments;
}

pid_t Command::start(const std::string& arguments, const std::string& before) const {
  const std::string line = fmt::format("{}\nexec '{}' {} >'{}' 2>&1", before,
                                       (build_dir() / "fp8check").string(), arguments, path("log"));
  const std::array<const char*, 4> words{"sh", "-c", line.c_str(), nullptr};
  // A shell's background jobs ignore SIGINT, and the tests may be one.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  pid_t id = 0;
  const int error = posix_spawnp(&id, words[0], nullptr, &attributes,
                                 const_cast<char* const*>(words.data()), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw Error("cannot start a shell");
  return id;
}

int Command::finish(pid_t started, int64_t* peak_bytes) {
  int status = 0;
  rusage used{};
  wait4(started, &status, 0, &used);
  // A process inherits its parent's peak, which then says nothing about it.
  rusage own{};
  getrusage(RUSAGE_SELF, &own);
  if (peak_bytes != nullptr && used.ru_maxrss > own.ru_maxrss) *peak_bytes = used.ru_maxrss * 1024;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

bool Command::eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 3000; ++tries) {
    if (condition()) return true;
    usleep(20'000);
  }
  return false;
}

}  // namespace fp8check::testing
