// Running a kernel on a case, several times and in several ways.
#pragma once

#include "fp8check/report.h"
#include "run/buffers.h"
#include "run/emulation.h"

namespace fp8check {

// In Verdict::failures: a call that crashed, hung or ended with an error.
constexpr const char* kCrash = "crash";

// Afterwards `judged` holds the outputs that the verdict is about. `emulation` may be null. Throws
// PluginError.
Verdict run_case(Buffers& buffers, Emulation* emulation, RanOn ran_on, Case& judged,
                 const Supports& supports);

}  // namespace fp8check
