// Writing a report wherever the command line wants it, even if the run does not reach its end.
#pragma once

#include <csignal>
#include <mutex>
#include <thread>

#include "options.h"
#include "report/known_failures.h"

namespace fp8check::cli {

class ReportWriter {
 public:
  // Replaces the report files at once, by `heading` and a case that was not run, so that no older
  // report outlives this run. Throws Error for what would otherwise spoil the end of a long one.
  // Standard output is the one of this moment.
  ReportWriter(const Options& options, Report heading);
  ~ReportWriter();
  ReportWriter(const ReportWriter&) = delete;
  ReportWriter& operator=(const ReportWriter&) = delete;

  // Writes each report that it can, and returns the exit status, or throws for the first that it
  // could not.
  int write(Report report, bool prints = true) const;

  // Only the files that a later report will replace. It never throws.
  void write_partial(Report report) const;

  [[nodiscard]] bool has_files() const { return !files_.empty(); }
  [[nodiscard]] KnownFailures known() const { return known_.value_or(KnownFailures()); }

 private:
  struct File {
    std::string path;
    std::string (*render)(const Report&);
  };

  void mark_known(Report& report) const;
  void summarize(const Report& report) const;

  const Options& options_;
  std::optional<KnownFailures> known_;
  std::vector<File> files_;
  int output_ = -1;
};

// Throws an Error that names the file, unless it is absent, empty or an earlier report.
void check_report_path(const std::filesystem::path& path, const Options& options);

// If the file is a report, replaces it by one that was not run.
void withdraw_report(const std::string& path, const std::string& why);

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
