#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "io/text.h"
#include "judge/comparison.h"
#include "sweep/plan.h"

namespace fp8check {

bool is_essential(const std::string& probe) { return probe == "positions" || probe == "realistic"; }

std::vector<PlannedCase> probes_of(const TuningRow& row, Request request, bool all) {
  const std::set<std::string> waived = std::exchange(request.supports.waived, {});
  std::vector<PlannedCase> probes = plan(request);
  const auto at_shape = [&](const PlannedCase& probe) { return probe.shape == row.shape; };
  // An operation may have moved to the nearest shape that it has.
  if (std::ranges::none_of(probes, [&](const auto& probe) {
        return probe.probe == "realistic" && at_shape(probe);
      })) {
    throw Error(fmt::format("fp8check has no {} of this shape", request.kernel));
  }
  std::erase_if(probes, [&](const PlannedCase& probe) {
    return waived.contains(probe.probe) ||
           (!all && !(is_essential(probe.probe) && at_shape(probe)));
  });
  if (probes.empty()) throw Error("supports waives every probe of this row");
  return probes;
}

Verdict row_verdict(std::vector<Verdict> parts) {
  std::set<std::string> judged;
  std::vector<Refused> refused;
  std::vector<Names> failures;
  for (const Verdict& part : parts) {
    judged.insert(part.probes.begin(), part.probes.end());
    for (const Refused& one : part.refused) {
      if (std::ranges::count(refused, one.what, &Refused::what) == 0) refused.push_back(one);
    }
    for (const Names& kinds : failures_of(part)) {
      if (std::ranges::count(failures, kinds) == 0) failures.push_back(kinds);
    }
  }
  if (const auto first = std::ranges::find(parts, Status::fail, &Verdict::status);
      first != parts.end()) {
    const auto later = std::ranges::stable_partition(
        first + 1, parts.end(), [](const Verdict& part) { return part.status != Status::fail; });
    if (!later.empty()) {
      first->notes.push_back(fmt::format("{} failed too; the last: {}",
                                         counted(later.size(), "later probe"),
                                         fmt::join(later.back().notes, "; ")));
    }
    parts.erase(later.begin(), later.end());
  }
  Verdict verdict = combine(parts);
  verdict.probes.assign(judged.begin(), judged.end());
  verdict.refused = refused;
  verdict.failures = failures;
  for (const Refused& one : refused) {
    if (verdict.status != Status::pass || !is_essential(one.what) || judged.contains(one.what))
      continue;
    verdict.status = Status::skipped;
    verdict.notes = {fmt::format("its probe {} was refused: {}", one.what, one.reason)};
  }
  return verdict;
}

}  // namespace fp8check
