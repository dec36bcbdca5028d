// The second phase of a check, which follows the code paths that the plan reached. See
// docs/cases.md#code-paths.
#pragma once

#include <functional>
#include <span>

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

// A case beyond the plan. plan(request) has it, under the name `planned_as`.
struct ExtraCase {
  PlannedCase planned;
  Request request;
  std::string planned_as;
};

// Runs a case, and adds its verdict to the report. False if the run is to stop.
using ExtraCaseRunner = std::function<bool(const ExtraCase&)>;

// Finds the switches between paths, gives each path the probes that it lacks, and finds the exact
// length at which failures begin. The report's first verdicts are those of `planned`, of which
// those that `raced` names had the runs for races.
FollowUp follow_paths(const Request& request, std::span<const PlannedCase> planned,
                      const std::set<std::string>& raced, const Report& report,
                      const ExtraCaseRunner& run);

}  // namespace fp8check
