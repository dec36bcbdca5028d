// The rows that a check takes from the tuning tables of an adapter's library.
#include <fmt/ranges.h>

#include <algorithm>

#include "core/contract.h"
#include "core/plan.h"
#include "core/supports.h"
#include "io/file.h"
#include "run/kernel_host.h"
#include "sweep/plan.h"

namespace fp8check {
namespace {

// By level.
constexpr std::array<int64_t, 3> kMostTableRows{8, 256, 20'000};
constexpr std::array<int64_t, 3> kMostTableElements{1 << 26, int64_t{1} << 32, int64_t{1} << 40};

bool is_of_contract(const TuningRow& row, const Request& request) {
  if (row.kernel != find_operation(request.kernel).name()) return false;
  Request own = request;
  own.keys = row.keys;
  own.keys.merge(Keys(request.keys));
  return read_as([&] { return contract_of(own).keys; }) == contract_of(request).keys;
}

// The same in the rows that run one kernel in one way, whichever table they are in.
std::string config_of(const TuningRow& row) {
  return fmt::format("{} {} {} {} {}", value_or(row.tuning, "json", row.origin.kernel_name),
                     value_or(row.tuning, "table"), value_or(row.tuning, "splitK"),
                     value_or(row.tuning, "libtype"), value_or(row.tuning, "cu_num"));
}

// For each config, the cheapest row that the kernel takes; and those from the cheapest up.
std::vector<PlannedRow> row_for_each_config(const Names& files, const RunOptions& options,
                                            Names& warnings) {
  const Request& request = options.request;
  const auto rank = [&](const PlannedRow& planned) {
    const Shape& shape = planned.row.shape;
    const Names dimensions = find_operation(request.kernel).dimensions();
    return std::pair(fit_shape(shape, dimensions, request.supports) != shape, cost_of(planned.row));
  };
  std::map<std::string, PlannedRow> by_config;
  for (const std::string& file : files) {
    try {
      for (PlannedRow& planned : plan_sweep(options, {}, read_tables({file}, {})).rows) {
        const TuningRow& row = planned.row;
        if (!planned.skipped.empty() || row.origin.kernel_name.empty() ||
            !is_of_contract(row, request)) {
          continue;
        }
        PlannedRow& best = by_config.try_emplace(config_of(row), planned).first->second;
        if (rank(planned) < rank(best)) best = planned;
      }
    } catch (const Error& error) {
      warnings.push_back(fmt::format("a table of the library was left out: {}", error.what()));
    }
  }
  std::vector<PlannedRow> rows;
  for (auto& entry : by_config) {
    PlannedRow& planned = rows.emplace_back(std::move(entry.second));
    // The plan has given the library every kind of probe.
    planned.all_probes = request.level == Level::thorough;
    planned.row.origin.group.clear();
    planned.is_largest = true;
    planned.row.tuning["installed"] = "true";  // so the library need not be built anew for it
  }
  std::ranges::stable_sort(rows, {}, rank);
  return rows;
}

}  // namespace

void run_library_tables(const RunOptions& of_plan, Subject& subject, CheckRun& run) {
  Report& report = run.report();
  const KernelFacts facts = subject.facts();
  RunOptions options = of_plan;
  if (!facts.table_limits.empty()) {
    options.subject.supports = facts.table_limits;
    options.request.supports = parse_supports(facts.table_limits);
  }
  const std::vector<PlannedRow> rows = row_for_each_config(facts.tables, options, report.warnings);
  if (rows.empty()) return;
  const auto level = static_cast<size_t>(options.request.level);
  FollowUp used{"tables", 0, kMostTableRows[level], 0, kMostTableElements[level]};
  OpenSubject opened{subject, {}, options.request.supports};
  std::map<std::string, int> uses;
  for (const PlannedRow& planned : rows) {
    const TuningRow& row = planned.row;
    const std::string place = fmt::format("{}:{}", row.origin.file, row.origin.line);
    const auto cost = static_cast<int64_t>(std::min(cost_of(row) / kCostOfOneElement, 0x1p53));
    if (run.has_stopped() || used.cases == used.most_cases ||
        used.elements + cost > used.most_elements) {
      used.left["configs that were not run"].push_back(place);
      continue;
    }
    Verdict verdict = judge_row(planned, options, opened, run);
    if (verdict.row && verdict.row->for_another_gpu) continue;
    ++used.cases;
    used.elements += cost;
    // Nobody asked for this row, so a library that will not run it has done no wrong.
    if (verdict.status == Status::skipped || verdict.status == Status::not_run) {
      used.left["configs that could not be run"].push_back(
          fmt::format("{}: {}", place, fmt::join(verdict.notes, "; ")));
      continue;
    }
    if (const int use = ++uses[verdict.name]; use > 1) verdict.name += fmt::format("-{}", use);
    run.add(std::move(verdict));
    run.end_suite();
  }
  report.scope.follow_ups.push_back(used);
}

}  // namespace fp8check
