// Showing how far a long run has come.
#pragma once

#include <unistd.h>

#include <chrono>

#include "run/options.h"

namespace fp8check {

// A terminal shows what is being worked on, in one line that goes away at the end. Anything else,
// such as a CI log, gets a plain line every half minute, so a short run leaves nothing there.
class Progress {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kInterval{30};

  explicit Progress(int output = STDERR_FILENO,
                    std::function<Clock::time_point()> now = Clock::now);
  ~Progress() { clear(); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // Work on `name` starts, after `done` of `total`.
  void show(size_t done, size_t total, const std::string& name, size_t failed = 0);

  // As a RunObserver.
  void observe(const Report& so_far, size_t total, const std::string& name);

  // Takes a terminal's line away, so that other text can be printed.
  void clear();

 private:
  int output_;
  std::function<Clock::time_point()> now_;
  bool is_terminal_ = isatty(output_) != 0;
  bool is_shown_ = false;
  Clock::time_point start_ = now_();
  Clock::time_point last_ = start_;
};

}  // namespace fp8check
