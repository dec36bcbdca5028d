// A run's failures, by the fault that explains them. One fault fails hundreds of cases.
#pragma once

#include "report/lines.h"

namespace fp8check {

// Printable lines: the first faults in full, each with an example, and then a line for each other.
std::string describe_faults(const Report& report);

}  // namespace fp8check
