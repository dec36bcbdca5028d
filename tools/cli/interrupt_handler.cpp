// Keeping the verdicts of a run that does not reach its end.
#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <utility>

#include "io/text.h"
#include "report/coverage.h"
#include "report_writer.h"

namespace fp8check::cli {
namespace {

using Clock = std::chrono::steady_clock;

// The first three ask the process to end. The rest are crashes of its own.
constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
constexpr size_t kRequests = 3;

// A signal handler can reach nothing else.
std::array<int, 2> alarm_pipe{-1, -1};
std::atomic<bool> signalled = false;

void ring(uint8_t signal) {
  [[maybe_unused]] const ssize_t written = write(alarm_pipe[1], &signal, 1);
}

void on_request(int signal) {
  signalled = true;
  ring(signal);
}

// The watcher may be stuck on a lock that this thread holds, so it gets only so long.
void on_crash(int signal) {
  on_request(signal);
  sleep(10);
  raise(signal);
}

// Returns the actions that it replaces.
std::vector<struct sigaction> catch_signals() {
  std::vector<struct sigaction> replaced(kSignals.size());
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &replaced[i]);
    // What nohup ignores stays ignored, and a sanitizer keeps its own handlers.
    if (replaced[i].sa_handler != SIG_DFL) continue;
    struct sigaction action {};
    action.sa_handler = i < kRequests ? on_request : on_crash;
    action.sa_flags = i < kRequests ? SA_RESTART : static_cast<int>(SA_RESETHAND);
    sigaction(kSignals[i], &action, nullptr);
  }
  return replaced;
}

}  // namespace

InterruptHandler::InterruptHandler(const ReportWriter& writer, Report heading)
    : writer_(writer), report_(std::move(heading)) {
  if (alarm_pipe[0] < 0 && pipe2(alarm_pipe.data(), O_CLOEXEC) != 0) {
    throw Unavailable(fmt::format("cannot make a pipe: {}", std::strerror(errno)));
  }
  watcher_ = std::thread(&InterruptHandler::watch, this);
  replaced_ = catch_signals();
}

InterruptHandler::~InterruptHandler() { stop(); }

void InterruptHandler::stop() {
  if (!watcher_.joinable()) return;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &replaced_[i], nullptr);
  ring(0);
  watcher_.join();
}

void InterruptHandler::note(const Report& so_far, size_t total, const std::string& running) {
  // Ctrl-C also reaches a Python kernel's process, and that is no failure of the kernel.
  if (signalled) return;
  const std::lock_guard lock(mutex_);
  for (size_t i = report_.cases.size(); i < so_far.cases.size(); ++i) {
    report_.cases.push_back(so_far.cases[i]);
    if (report_.cases.back().status != Status::fail) report_.cases.back().repeat.clear();
    changed_ = true;
  }
  if (so_far.subject != Report().subject) report_.subject = so_far.subject;
  report_.device = so_far.device;
  report_.seed = so_far.seed;
  report_.versions = so_far.versions;
  report_.shard = so_far.shard;
  report_.scope = so_far.scope;
  if (report_.warnings.size() != so_far.warnings.size()) report_.warnings = so_far.warnings;
  total_ = total;
  running_ = running;
}

Report InterruptHandler::unfinished(const std::string& why) {
  const std::lock_guard lock(mutex_);
  Verdict rest = not_run(std::string(kUnfinished), why);
  if (total_ > 0) {
    rest.notes.push_back(fmt::format("it had done {} of {}{}", report_.cases.size(),
                                     counted(total_, "case"),
                                     running_.empty() ? "" : ", and was at " + running_));
  }
  Report report = report_;
  report.cases.push_back(rest);
  return report;
}

Report InterruptHandler::abandon(const std::string& why) {
  stop();
  return unfinished(why);
}

void InterruptHandler::die(int signal) {
  // Whatever a full pipe or a damaged heap does to the writing, the process ends.
  std::signal(SIGALRM, SIG_DFL);
  alarm(10);
  try {
    if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\n");
    writer_.write(unfinished(fmt::format("the run was ended by a signal ({})", strsignal(signal))));
  } catch (const std::exception& error) {
    fmt::print(stderr, "fp8check: {}\n", printable(error.what()));
  }
  std::signal(signal, SIG_DFL);
  raise(signal);
  _exit(128 + signal);  // a container's first process survives its own signals
}

void InterruptHandler::watch() {
  // Partial reports take at most a twentieth of the time, however long the report grows.
  constexpr std::chrono::milliseconds kLeastPause(1000);
  for (auto pause = kLeastPause;;) {
    pollfd watched{alarm_pipe[0], POLLIN, 0};
    uint8_t signal = 0;
    if (poll(&watched, 1, static_cast<int>(pause.count())) > 0 &&
        read(alarm_pipe[0], &signal, 1) == 1) {
      if (signal == 0) return;
      die(signal);
    }
    if (const std::lock_guard lock(mutex_);
        !writer_.has_files() || !std::exchange(changed_, false)) {
      continue;
    }
    const auto start = Clock::now();
    writer_.write_partial(unfinished("the run is still going on, or was killed"));
    pause = std::max(kLeastPause, std::chrono::duration_cast<std::chrono::milliseconds>(
                                      20 * (Clock::now() - start)));
  }
}

}  // namespace fp8check::cli
