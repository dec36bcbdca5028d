#include "progress.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "io/text.h"

namespace fp8check::cli {
namespace {

constexpr std::array kCrashes{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};

// A signal handler can reach nothing else.
struct CrashState {
  LastWords words;
  int standard_output = STDOUT_FILENO;
  std::array<struct sigaction, kCrashes.size()> replaced;
  std::array<char, 1 << 16> stack;
};

CrashState& crash_state() {
  static CrashState state;
  return state;
}

void write_to(int file, const std::string& text) {
  [[maybe_unused]] const ssize_t written = write(file, text.data(), text.size());
}

void report_crash(int /*signal*/) {
  const LastWords& words = crash_state().words;
  if (words.text.empty()) return;
  write_to(STDERR_FILENO, words.text);
  if (words.json_path == "-") {
    write_to(crash_state().standard_output, words.json);
  } else if (!words.json_path.empty()) {
    write_to(creat(words.json_path.c_str(), 0666), words.json);
  }
  _exit(1);
}

void show(const std::string& line) {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K{:.79}", printable(line));
}

}  // namespace

Progress::Progress(size_t done, size_t total, const std::string& name, LastWords words) {
  show(fmt::format("[{}/{}] {}", done + 1, total, name));
  if (words.text.empty()) return;
  CrashState& state = crash_state();
  state.words = std::move(words);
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
  for (size_t i = 0; i < kCrashes.size() && !state.words.text.empty(); ++i) {
    sigaction(kCrashes[i], &state.replaced[i], nullptr);
  }
  state.words = {};
}

QuietOutput::QuietOutput() {
  crash_state().standard_output = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
}

QuietOutput::~QuietOutput() {
  std::fflush(stdout);
  const int saved = std::exchange(crash_state().standard_output, STDOUT_FILENO);
  dup2(saved, STDOUT_FILENO);
  close(saved);
}

}  // namespace fp8check::cli
