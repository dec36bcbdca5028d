// What a sweep does with each row, and which shard does it.
#pragma once

#include "sweep/sweep.h"
#include "sweep/tables/table.h"

namespace fp8check {

struct PlannedRow {
  TuningRow row;
  std::string skipped;       // why, if it is
  bool all_probes = false;   // otherwise "positions" and "realistic"
  std::string race_group{};  // the same in rows that run the same kernel in the same way
  bool is_largest = false;   // of its race group

  // With no outcome, unless it is skipped.
  [[nodiscard]] Verdict blank_verdict(const std::string& arch) const;
};

struct SweepPlan {
  std::vector<PlannedRow> rows;  // of this shard
  Names warnings;
  std::optional<Shard> shard;
};

// Throws Error.
TuningTable tables_of(const RunOptions& options, const SweepOptions& sweep);

// With an empty arch, no row is for another GPU. Throws Error.
SweepPlan plan_sweep(const RunOptions& options, const SweepOptions& sweep, TuningTable table);

// Making, moving and judging an element costs about as much as this many multiply-adds.
constexpr double kCostOfOneElement = 200;

// Of one probe at the row's shape, in multiply-adds.
double cost_of(const TuningRow& row);

// One row's verdict, with the command that repeats it in a sweep of its table alone.
Verdict judge_row(const PlannedRow& planned, const RunOptions& options, OpenSubject& opened,
                  CheckRun& run);

// By file and line, so that a report is the same however its rows were shared out.
void sort_by_row(std::vector<Verdict>& verdicts);

}  // namespace fp8check
