#include "journal.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <utility>

#include "io/text.h"

namespace fp8check::cli {
namespace {

using Clock = std::chrono::steady_clock;

// The first three ask the process to end. The rest are crashes of its own.
constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
constexpr size_t kRequests = 3;

// A signal handler can reach nothing else.
Journal* current = nullptr;
std::array<int, 2> alarm_pipe{-1, -1};
std::array<struct sigaction, kSignals.size()> replaced;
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

void catch_signals() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &replaced[i]);
    // What nohup ignores stays ignored, and a sanitizer keeps its own handlers.
    if (replaced[i].sa_handler != SIG_DFL) continue;
    struct sigaction action {};
    action.sa_handler = i < kRequests ? on_request : on_crash;
    action.sa_flags = i < kRequests ? SA_RESTART : static_cast<int>(SA_RESETHAND);
    sigaction(kSignals[i], &action, nullptr);
  }
}

}  // namespace

Journal::Journal(const Delivery& delivery, Report heading)
    : delivery_(delivery), report_(std::move(heading)) {
  if (alarm_pipe[0] < 0 && pipe2(alarm_pipe.data(), O_CLOEXEC) != 0) {
    throw Unavailable(fmt::format("cannot make a pipe: {}", std::strerror(errno)));
  }
  watcher_ = std::thread(&Journal::watch, this);
  current = this;
  catch_signals();
}

Journal::~Journal() { stop(); }

void Journal::stop() {
  if (!watcher_.joinable()) return;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &replaced[i], nullptr);
  current = nullptr;
  ring(0);
  watcher_.join();
}

void Journal::note(const Report& so_far, size_t total, const std::string& running) {
  // Ctrl-C also reaches a Python kernel's process, and that is no failure of the kernel.
  if (current == nullptr || signalled) return;
  const std::lock_guard lock(current->mutex_);
  Report& kept = current->report_;
  for (size_t i = kept.cases.size(); i < so_far.cases.size(); ++i) {
    kept.cases.push_back(so_far.cases[i]);
    if (kept.cases.back().status != Status::fail) kept.cases.back().repeat.clear();
    current->changed_ = true;
  }
  if (so_far.subject != Report().subject) kept.subject = so_far.subject;
  kept.device = so_far.device;
  kept.seed = so_far.seed;
  kept.versions = so_far.versions;
  kept.shard = so_far.shard;
  kept.scope = so_far.scope;
  if (kept.warnings.size() != so_far.warnings.size()) kept.warnings = so_far.warnings;
  current->total_ = total;
  current->running_ = running;
}

Report Journal::unfinished(const std::string& why) {
  const std::lock_guard lock(mutex_);
  Verdict rest;
  rest.name = kUnfinished;
  rest.notes = {why};
  if (total_ > 0) {
    rest.notes.push_back(fmt::format("it had done {} of {}{}", report_.cases.size(),
                                     counted(total_, "case"),
                                     running_.empty() ? "" : ", and was at " + running_));
  }
  Report report = report_;
  report.cases.push_back(rest);
  return report;
}

Report Journal::abandon(const std::string& why) {
  stop();
  return unfinished(why);
}

void Journal::die(int signal) {
  // Whatever a full pipe or a damaged heap does to the delivery, the process ends.
  std::signal(SIGALRM, SIG_DFL);
  alarm(10);
  try {
    if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\n");
    delivery_.deliver(
        unfinished(fmt::format("the run was ended by a signal ({})", strsignal(signal))));
  } catch (const std::exception& error) {
    fmt::print(stderr, "fp8check: {}\n", printable(error.what()));
  }
  std::signal(signal, SIG_DFL);
  raise(signal);
  _exit(128 + signal);  // a container's first process survives its own signals
}

void Journal::watch() {
  // Drafts take at most a twentieth of the time, however long the report grows.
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
        !delivery_.has_files() || !std::exchange(changed_, false)) {
      continue;
    }
    const auto start = Clock::now();
    delivery_.draft(unfinished("the run is still going on, or was killed"));
    pause = std::max(kLeastPause, std::chrono::duration_cast<std::chrono::milliseconds>(
                                      20 * (Clock::now() - start)));
  }
}

}  // namespace fp8check::cli
