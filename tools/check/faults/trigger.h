// Real faults are rarely on everywhere, and mutants that are would flatter the checker.
#pragma once

#include "faults/fault.h"

namespace fp8check {

// Where a fault is on.
struct Trigger {
  std::string id, description;
  Needs hides;  // what it takes away from a fault
  // Whether it is on for an element of an output.
  std::function<bool(const Case& filled, const std::string& output, const Shape& index)> is_on;
  // False if it is off for the whole case, so that the mutant need not run.
  std::function<bool(const Case& blank)> may_be_on = [](const Case&) { return true; };

  // While the kernel's dimension of this name is from `least` to `most`. It uses lengths().
  static Trigger range(const std::string& dimension, int64_t least, int64_t most);

  // One tile of the last two axes of "out". A negative number counts tiles from the end.
  static Trigger tile(int64_t rows, int64_t columns, int64_t tile_row, int64_t tile_column);

  // The indices from `first` to `last` of one axis, which `what` names, in every output. It is
  // off if "out" is too short for them.
  static Trigger slice(const std::string& what, size_t axis, int64_t first, int64_t last);

  [[nodiscard]] Trigger hiding(Needs more) const;

  // A kernel that gives what `wrong` does where the fault is on, and elsewhere what `right` does.
  [[nodiscard]] RunKernel choosing(RunKernel wrong, RunKernel right) const;
};

}  // namespace fp8check
