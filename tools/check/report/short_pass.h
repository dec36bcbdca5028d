// A pass, in a few lines.
#pragma once

#include "report/lines.h"

namespace fp8check {

// The five lines, at most, that come before the verdict: how the cases were judged, what they show
// of the kernel, the scope, the contract, and what was not tested.
std::string summarize_pass(const Report& report);

}  // namespace fp8check
