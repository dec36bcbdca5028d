// The probes of one row of a sweep, and the one verdict that they give.
#pragma once

#include "sweep/tables/table.h"

namespace fp8check::cli {

// Every row gets these kinds, and is not judged without them.
bool is_essential(const std::string& probe);

// Throws Error if the row's shape is not taken.
std::vector<PlannedCase> probes_of(const TuningRow& row, Request request, bool all);

// It shows the first probe that failed, and keeps the faults of them all.
Verdict row_verdict(std::vector<Verdict> parts);

}  // namespace fp8check::cli
