#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include "io/text.h"

namespace fp8check::cli {

// While it lasts, a terminal shows which case is being worked on.
class Progress {
 public:
  Progress(size_t done, size_t total, const std::string& name) {
    show(fmt::format("[{}/{}] {}", done + 1, total, name));
  }
  ~Progress() { show(""); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

 private:
  static void show(const std::string& line) {
    if (isatty(STDERR_FILENO) != 0)
      fmt::print(stderr, "\r\x1b[K{}", shortened(printable(line), 76));
  }
};

}  // namespace fp8check::cli
