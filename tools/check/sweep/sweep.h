// Checking every row of tuning tables, and joining the reports of shards.
#pragma once

#include "run/check_run.h"

namespace fp8check {

// Each member but the first is the command's option of that name.
struct SweepOptions {
  Names tables;
  bool between = false;
  bool shapes_only = false;
  int64_t tp = 1;
  std::optional<Shard> shard;

  // The arguments that choose the sweep's cases and its subject, from "sweep" on.
  [[nodiscard]] Names arguments(const RunOptions& run) const;
};

Report run_sweep(RunOptions options, const SweepOptions& sweep, const Environment& environment);

// The cases with no outcome, unless they would be skipped. Each has the shape M, N, K.
Report list_sweep(RunOptions options, const SweepOptions& sweep);

// The TableRunner of a check. It runs one row for each distinct config in the subject's tables that
// is for this GPU and this contract, within a budget.
void run_library_tables(const RunOptions& of_plan, Subject& subject, CheckRun& run);

// Of JSON reports. Throws Error unless they belong together.
Report merge_reports(const Names& files);

// What came back from a cluster: a JSON report, or else why there is none.
struct RemoteShard {
  std::string json;
  std::string lost;
};

Report merge_shards(const std::vector<RemoteShard>& shards, uint64_t seed);

}  // namespace fp8check
