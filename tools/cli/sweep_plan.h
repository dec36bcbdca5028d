// What a sweep does with each row, and which shard does it.
#pragma once

#include "options.h"
#include "sweep/tables/table.h"

namespace fp8check::cli {

struct Job {
  TuningRow row;
  std::string skipped;       // why, if it is
  bool all_probes = false;   // otherwise "positions" and "realistic"
  std::string race_group{};  // the same in rows that run the same kernel in the same way
  bool is_largest = false;   // of its race group

  // With no outcome, unless it is skipped.
  [[nodiscard]] Verdict blank_verdict(const std::string& arch) const;
};

struct SweepPlan {
  std::vector<Job> jobs;  // of this shard
  Names warnings;
  std::optional<Shard> shard;
};

// Throws Error.
Table tables_of(const Options& options);

// With an empty arch, no row is for another GPU. Throws Error.
SweepPlan plan_sweep(const Options& options, Table table);

// By file and line, so that a report is the same however its rows were shared out.
void sort_by_row(std::vector<Verdict>& verdicts);

// The number of cases in all the shards of Shard::plan; empty if it does not say.
std::optional<size_t> cases_in(const std::string& plan);

}  // namespace fp8check::cli
