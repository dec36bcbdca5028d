// Scoring a plan on faults that are on only at some shapes, as those of a dispatcher are.
#pragma once

#include "core/operation.h"

namespace fp8check {

struct ReachScore {
  int64_t triggers = 0;
  int64_t reached_by_lists = 0;  // by the cases that are not from the covering design
  Names not_reached;             // such as "M > 3000 and N is odd"
  int64_t mutants = 0;
  Names not_caught;
};

// Draws triggers of one or two conditions on the dimensions, each of which some case within
// production's range and under the cap meets, and looks for each in the request's plan. The first
// `mutants` that are reached also switch on a fault, and the plan is run on that kernel.
ReachScore score_reach(const Request& request, int64_t triggers, int64_t mutants);

}  // namespace fp8check
