// A run's failures, by the fault that explains them. One fault fails hundreds of cases.
#pragma once

#include "report/lines.h"

namespace fp8check {

struct FaultGroup {
  // The kind of fault. If none was diagnosed, it is empty, and `symptom` may say what happened
  // instead, as for a crash. That has no details, so it is the same in every case.
  std::string kind, symptom;
  Cases cases{};
  // The cases that confirm the kind, or that crashed. A group with none may be no more than
  // another group's fault, on data that cannot show which it is.
  Cases certain{};
};

// Of the failures that are not known ones. The certain groups come first, and then the largest. A
// case with two faults is in two groups.
std::vector<FaultGroup> group_failures(const Report& report);

// Printable lines: the first faults in full, each with an example, and then a line for each other.
std::string describe_faults(const Report& report);

}  // namespace fp8check
