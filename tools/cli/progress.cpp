#include "progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "io/text.h"

namespace fp8check::cli {
namespace {

constexpr std::array kCrashes{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};

// A signal handler can reach nothing else.
struct CrashState {
  std::string last_words;  // empty while no kernel runs
  std::array<struct sigaction, kCrashes.size()> replaced;
  std::array<char, 1 << 16> stack;
};

CrashState& crash_state() {
  static CrashState state;
  return state;
}

void report_crash(int /*signal*/) {
  const std::string& words = crash_state().last_words;
  if (words.empty()) return;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, words.data(), words.size());
  _exit(1);
}

void show(const std::string& line) {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K{:.79}", printable(line));
}

}  // namespace

Progress::Progress(size_t done, size_t total, const std::string& name, const std::string& repeat) {
  show(fmt::format("[{}/{}] {}", done + 1, total, name));
  if (repeat.empty()) return;
  CrashState& state = crash_state();
  state.last_words =
      fmt::format("\nFAIL {}: the kernel crashed, or ended the process\n  repeat: {}\n",
                  printable(name), printable(repeat));
  // A kernel that calls exit(0) has not passed.
  [[maybe_unused]] static const int registered = std::atexit([] { report_crash(0); });
  const stack_t stack{state.stack.data(), 0, state.stack.size()};
  sigaltstack(&stack, nullptr);
  struct sigaction action {};
  action.sa_handler = report_crash;
  action.sa_flags = SA_ONSTACK;
  for (size_t i = 0; i < kCrashes.size(); ++i) sigaction(kCrashes[i], &action, &state.replaced[i]);
}

Progress::~Progress() {
  show("");
  CrashState& state = crash_state();
  for (size_t i = 0; i < kCrashes.size() && !state.last_words.empty(); ++i) {
    sigaction(kCrashes[i], &state.replaced[i], nullptr);
  }
  state.last_words.clear();
}

}  // namespace fp8check::cli
