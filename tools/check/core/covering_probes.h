// The probes that a plan has beyond its lists, at the shapes of the covering design.
#pragma once

#include "core/plan.h"

namespace fp8check {

// A grid has at most this many blocks along y or z. A kernel may refuse a case with more rows, and
// operations list one such length among their exempt shapes.
constexpr int64_t kMostBlocksAlongY = 65'535;
constexpr int64_t kPastGridLimit = 65'600;

// `listed` are the plan's other probes at `standard`, which spare it some. The probes of each level
// begin with those of the level below.
Probes covering_probes(const Plan& plan, const ProbeTable& table, const Probes& listed,
                       uint64_t seed);

}  // namespace fp8check
