// Finding the keys with which a kernel that failed would pass, and what they cost.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

// A case with the kernel's outputs.
struct KeptCase {
  Case judged;
  Keys given;  // the keys that were stated, from which the rest of its contract followed
  Verdict verdict;
  double work = 0;  // of judging it
  double rank = 0;  // how much it is worth keeping
};

// The few cases of a run that the search needs.
struct KeptCases {
  bool keeps_realistic = false;
  std::vector<KeptCase> failures{}, realistic{};

  void offer(const Case& judged, const Keys& given, const Verdict& verdict);
};

// Runs the kernel with these keys added, until it fails. Returns the number of cases that passed,
// or 0 if the kernel did not. Throws Error or Unavailable if it cannot be run so.
using RunWithKeys = std::function<int64_t(const Keys& added, KeptCases& kept)>;

// Keys are first tried on the outputs that were kept, so the kernel is run again only if they
// explain all of those.
std::optional<PassesWith> find_passing_keys(const KeptCases& kept, const RunWithKeys& run);

// The case as it would be if `added` had been stated beside `given`. Throws Error.
Case with_keys_added(Case judged, const Keys& given, const Keys& added);

}  // namespace fp8check
