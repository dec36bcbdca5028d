// The code paths that a run reached, and how a report names them. See docs/cases.md#code-paths.
#pragma once

#include <set>

#include "core/signature.h"
#include "fp8check/report.h"

namespace fp8check {

struct PathSummary {
  std::string name;
  int64_t cases = 0;
  int64_t failed = 0;
  std::vector<DimensionRange> dimensions{};
};

// Those that failed come first, and then those with the most cases.
std::vector<PathSummary> summarize_paths(const Report& report);

// Such as "3 were reached, and 1 failed".
std::string totals_of(const std::vector<PathSummary>& paths);

// A failure that was seen on no path in particular counts against that of the first call.
Names failed_paths(const Verdict& verdict);

// What the wrong paths have and the right ones lack, such as "in config BK=256" or "on the path
// split-k". Empty if it cannot be said briefly.
std::string told_apart(const std::set<std::string>& wrong, const std::set<std::string>& right);

// A report that was read from a file may hold any kernel and any shape. The first is null for a
// kernel that this release does not know.
const Signature* signature_of(const Verdict& verdict);
bool has_shape(const Verdict& verdict, const Signature& signature);

}  // namespace fp8check
