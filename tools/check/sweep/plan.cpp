#include "sweep/plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "core/plan.h"
#include "fp8check/check.h"
#include "io/checksum.h"
#include "sweep/tables/row_keys.h"

namespace fp8check {
namespace {

double multiply_adds(const TuningRow& row) {
  return find_operation(row.kernel).signature().work(row.shape);
}

// Those of the experts' weights, or of a product's operands and result.
double elements_of(const TuningRow& row) {
  const auto length = [&](const char* name) { return static_cast<double>(row.length(name)); };
  if (!row.is_matrix_product()) return 3 * length("H") * length("I") * length("E");
  const double products = multiply_adds(row);
  return products / length("M") + products / length("N") + products / length("K");
}

double work_of(const PlannedRow& planned) {
  return planned.skipped.empty() ? (planned.all_probes ? 20 : 2) * cost_of(planned.row) : 0;
}

// A count of compute units tells AMD's GPUs apart, and says nothing about any other.
bool is_for_another_gpu(const TuningRow& row, const std::string& arch) {
  return !arch.empty() && !row.arch.empty() && row.arch != arch &&
         (!row.arch_from_count || find_arch(arch).vendor == Vendor::amd);
}

// Rounding and special values are a kernel's own whatever the shape, so each kernel meets every
// probe once: at the least of its rows that fills a tile of 16. At `quick`, each contract does.
// Races show under load, so each kernel's largest row is marked too.
void choose_probes(std::vector<PlannedRow>& rows, Level level, const Supports& supports) {
  std::map<std::string, PlannedRow*> chosen;
  std::map<std::string, PlannedRow*> largest;
  const auto rank = [&](PlannedRow& planned) {
    const Shape& shape = planned.row.shape;
    const bool fits =
        fit_shape(shape, find_operation(planned.row.kernel).dimensions(), supports) == shape;
    return std::tuple(!fits, planned.row.m() < 16, multiply_adds(planned.row));
  };
  for (PlannedRow& planned : rows) {
    planned.all_probes = level == Level::thorough;
    if (!planned.skipped.empty()) continue;
    const TuningRow& row = planned.row;
    // The subject skips the rows of all counts of compute units but its own.
    const std::string contract =
        fmt::format("{} {} {} {} {}", row.kernel, row.keys, row.aiter_adapter,
                    value_or(row.tuning, "cu_num"), aiter_row_keys(row.tuning, row.arch, "bf16"));
    const std::string kernel =
        value_or(row.tuning, "json").empty() ? row.origin.kernel_name : row.tuning.at("json");
    planned.row.origin.group =
        fmt::format("{:016x}", checksum(level == Level::quick ? contract : contract + kernel));
    PlannedRow*& best = chosen[row.origin.group];
    if (best == nullptr || rank(planned) < rank(*best)) best = &planned;
    // Where a row names no kernel, the library picks one by its shape.
    planned.race_group =
        kernel.empty() ? row.name
                       : fmt::format("{} {} {}", contract, kernel, value_or(row.tuning, "splitK"));
    PlannedRow*& most = largest[planned.race_group];
    if (most == nullptr || multiply_adds(row) > multiply_adds(most->row)) most = &planned;
  }
  for (const auto& entry : largest) entry.second->is_largest = true;
  for (const auto& entry : chosen) entry.second->all_probes = true;
}

// The number of cases in all the shards, and a checksum of what they are. Paths are left out, since
// each machine may have its own.
std::string digest_of(RunOptions options, SweepOptions sweep, const std::vector<PlannedRow>& rows) {
  for (std::string* path : {&options.subject.plugin, &options.subject.impl, &options.profile}) {
    *path = std::filesystem::path(*path).filename();
  }
  options.subject.device.clear();
  options.subject.timeout = 0;
  sweep.tables.clear();
  std::string text = fmt::format("{} {}", version(), sweep.arguments(options));
  for (const PlannedRow& planned : rows) {
    Keys tuning = planned.row.tuning;
    tuning.erase("file");
    text += fmt::format("{} {} {} {}\n", planned.row.name, planned.row.kernel, planned.row.keys,
                        tuning);
  }
  return fmt::format("{}:{:016x}", rows.size(), checksum(text));
}

// The largest first, each to the shard with the least work so far.
std::vector<PlannedRow> rows_of_shard(const Shard& shard, const std::vector<PlannedRow>& all) {
  std::multimap<double, size_t, std::greater<>> by_work;
  for (size_t i = 0; i < all.size(); ++i) by_work.emplace(work_of(all[i]), i);
  std::vector<double> loads(shard.count);
  std::set<size_t> own;
  for (const auto& [work, i] : by_work) {
    const auto least = std::ranges::min_element(loads);
    *least += work;
    if (least - loads.begin() + 1 == shard.index) own.insert(i);
  }
  std::vector<PlannedRow> rows;
  for (const size_t i : own) rows.push_back(all[i]);
  return rows;
}

}  // namespace

double cost_of(const TuningRow& row) {
  constexpr double kMostProducts = 0x1p34;  // the rows of a larger case repeat
  return std::min(multiply_adds(row), kMostProducts) + kCostOfOneElement * elements_of(row);
}

Verdict PlannedRow::blank_verdict(const std::string& arch) const {
  Verdict verdict;
  verdict.name = row.name;
  verdict.kernel = row.kernel;
  verdict.arch = arch.empty() ? row.arch : arch;
  verdict.shape = row.shape;
  verdict.row = row.origin;
  if (!skipped.empty()) {
    verdict.status = Status::skipped;
    verdict.notes = {skipped};
  }
  return verdict;
}

Names SweepOptions::arguments(const RunOptions& run) const {
  Names own;
  if (tp != 1) own = {"--tp", std::to_string(tp)};
  if (between) own.emplace_back("--between");
  if (shapes_only) own.emplace_back("--shapes-only");
  Names argv{"sweep"};
  argv.insert(argv.end(), tables.begin(), tables.end());
  std::ranges::copy(run.arguments(own), std::back_inserter(argv));
  return argv;
}

TuningTable tables_of(const RunOptions& options, const SweepOptions& sweep) {
  const std::string& kernel = options.request.kernel;
  return read_tables(
      sweep.tables, {kernel.empty() ? "" : find_operation(kernel).name(), sweep.tp, sweep.between});
}

SweepPlan plan_sweep(const RunOptions& options, const SweepOptions& sweep, TuningTable table) {
  const std::string& arch = options.request.arch;
  SweepPlan plan{{}, table.warnings, sweep.shard};
  for (const std::string& name : options.only) {
    if (std::ranges::count(table.rows, name, &TuningRow::name) > 0) continue;
    throw Error(fmt::format("no row is the case '{}': --list shows their names", name));
  }
  for (TuningRow& row : table.rows) {
    if (sweep.shapes_only) {
      row.forget_kernel();
      row.arch.clear();
    }
    row.origin.for_another_gpu = is_for_another_gpu(row, arch);
    const std::string skipped =
        row.origin.for_another_gpu
            ? fmt::format("it is for {} (--shapes-only runs it here)", row.arch)
            : row.unsupported;
    plan.rows.push_back({std::move(row), skipped});
  }
  Supports supports = options.request.supports;
  for (auto& entry : supports.dimensions) entry.second = narrowed(entry.second, 1);
  choose_probes(plan.rows, options.request.level, supports);
  std::erase_if(plan.rows, [&](const PlannedRow& planned) {
    return !options.only.empty() && std::ranges::count(options.only, planned.row.name) == 0;
  });
  if (plan.shard) {
    plan.shard->plan = digest_of(options, sweep, plan.rows);
    plan.rows = rows_of_shard(*plan.shard, plan.rows);
  }
  return plan;
}

void sort_by_row(std::vector<Verdict>& verdicts) {
  std::ranges::stable_sort(verdicts, {}, [](const Verdict& one) {
    const TableRow row = one.row.value_or(TableRow());
    return std::tuple(row.file, row.line, Shape(one.shape.rbegin(), one.shape.rend()), one.name);
  });
}

}  // namespace fp8check
