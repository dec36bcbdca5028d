// Running a kernel on a case, several times and in several ways.
#pragma once

#include "fp8check/report.h"
#include "run/buffers.h"
#include "run/emulation.h"

namespace fp8check {

// In Verdict::failures: a call that crashed, hung or ended with an error.
constexpr const char* kCrash = "crash";

// Whether a case has the runs for races.
inline bool is_raced(const Effort& effort) { return effort.seeks_races && !effort.only_once; }

// Afterwards `judged` holds the outputs that the verdict is about. The buffers are the host's.
// Throws PluginError.
Verdict run_case(Buffers& buffers, KernelHost& host, RanOn ran_on, Case& judged,
                 const Supports& supports);

// Other data for a case's shape, so that a kernel which keeps something from one call for the next
// keeps the wrong thing.
// Inputs as valid as these: the first is negated, so are the odd rows of the others, and f32 scales
// are halved. No magnitude moves, since a probe puts large values only where every right kernel can
// take them. Indices, lengths and tensors with no negative value, such as routing weights, stay.
Case priming_inputs(Case priming);

}  // namespace fp8check
