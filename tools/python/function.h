// A Python callable as a plug-in. The checker fills, guards and reads its buffers as for any other;
// Python gets each buffer whole, guard zones included, and moves it to wherever the function runs.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fp8check/check.h"
#include "fp8check/plugin.h"

namespace fp8check::python {

// The arch and the product name.
using Gpu = std::optional<std::pair<std::string, std::string>>;

class Function {
 public:
  // See _core.pyi for `run`. Throws Error or Unavailable.
  Function(std::string name, nanobind::callable run, const std::string& arch, Gpu gpu);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  // Runs with or without the GIL, and must not outlive this.
  Subject& subject() { return subject_; }

 private:
  fp8check_plugin plugin();
  fp8check_status run(const fp8check_call& call, char* message);

  std::string name_;
  nanobind::callable run_;
  Gpu gpu_;
  std::map<const char*, std::vector<char>> buffers_;  // by their start; as long as the last upload
  Subject subject_;
};

// Rethrows the package's two exceptions as the library's, and any other as it is.
[[noreturn]] void rethrow_native(const nanobind::python_error& error);

}  // namespace fp8check::python
