#pragma once

#include <string>

namespace fp8check::cli {

// What is left behind if a kernel crashes.
struct LastWords {
  std::string text;  // for standard error; empty if no kernel runs
  std::string json;
  std::string json_path;  // "-" for standard output, or empty for none
};

// While it lasts, a terminal shows which case is being worked on, and a crash writes its last words
// and exits with status 1. One at a time.
class Progress {
 public:
  Progress(size_t done, size_t total, const std::string& name, LastWords words = {});
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
};

// While it lasts, whatever a kernel prints goes to standard error, and so stays out of a report.
class QuietOutput {
 public:
  QuietOutput();
  ~QuietOutput();
  QuietOutput(const QuietOutput&) = delete;
  QuietOutput& operator=(const QuietOutput&) = delete;
};

}  // namespace fp8check::cli
