#pragma once

#include <string>

namespace fp8check::cli {

// While it lasts, a terminal shows which case is being worked on, and a crash names that case and
// exits with status 1. One at a time.
class Progress {
 public:
  Progress(size_t done, size_t total, const std::string& name, const std::string& repeat = "");
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
};

}  // namespace fp8check::cli
