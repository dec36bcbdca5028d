// What the Python package adds to the command.
#pragma once

#include <string>

#include "fp8check/check.h"
#include "options.h"

namespace fp8check::cli {

struct OpenedImpl {
  Subject subject;
  Keys keys;      // what its contract sets; the user's keys come before these
  Keys supports;  // its limits with the user's, for parse_supports()
};

class PythonSide {
 public:
  virtual ~PythonSide() = default;

  // The subject that --impl names. Throws Error or Unavailable.
  virtual OpenedImpl open(const Options& options, const std::string& kernel,
                          const std::string& arch) = 0;

  // The adapters, for `list`.
  virtual std::string adapters() = 0;

  // Points to the adapters of the libraries that are installed; empty if there are none.
  virtual std::string advice(const std::string& kernel, const std::string& arch) = 0;
};

}  // namespace fp8check::cli
