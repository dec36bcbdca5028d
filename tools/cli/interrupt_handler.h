// Keeping the verdicts of a run that does not reach its end.
#pragma once

#include <csignal>
#include <mutex>
#include <thread>
#include <vector>

#include "report_writer.h"

namespace fp8check::cli {

// While it lasts, a signal that ends the process writes the verdicts so far, and the report files
// are brought up to date every few seconds, in case of SIGKILL. Each such report has a case that
// was not run, so it is never a pass. One at a time.
class InterruptHandler {
 public:
  // `heading` has no cases.
  InterruptHandler(const ReportWriter& writer, Report heading);
  ~InterruptHandler();
  InterruptHandler(const InterruptHandler&) = delete;
  InterruptHandler& operator=(const InterruptHandler&) = delete;

  // Takes note of a growing report, as a RunObserver.
  void note(const Report& so_far, size_t total, const std::string& running);

  // Stops writing. Returns the verdicts so far; if there is to be a report, it says `why`.
  Report abandon(const std::string& why);

 private:
  void watch();
  void stop();
  [[noreturn]] void die(int signal);
  Report unfinished(const std::string& why);

  const ReportWriter& writer_;
  std::mutex mutex_;  // of the next four
  Report report_;
  size_t total_ = 0;
  std::string running_;
  bool changed_ = true;
  std::vector<struct sigaction> replaced_;
  std::thread watcher_;
};

}  // namespace fp8check::cli
