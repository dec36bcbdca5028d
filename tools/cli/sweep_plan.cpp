#include "sweep_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <tuple>

#include "core/plan.h"
#include "fp8check/check.h"
#include "io/checksum.h"

namespace fp8check::cli {
namespace {

double multiply_adds(const Shape& shape) {
  if (shape.size() == 5) return 3.0 * shape[0] * shape[1] * shape[2] * shape[4];
  return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
}

// Making, moving and judging an element costs about as much as 200 multiply-adds.
double work_of(const Job& job) {
  if (!job.skipped.empty()) return 0;
  const Shape& shape = job.row.shape;
  const double products = multiply_adds(shape);
  double elements = 0;
  if (shape.size() == 5) {
    elements = 3.0 * shape[1] * shape[2] * shape[3];
  } else {
    for (auto length = shape.end() - 3; length != shape.end(); ++length) {
      elements += products / static_cast<double>(*length);
    }
  }
  constexpr double kMostProducts = 0x1p34;  // the rows of a larger case repeat
  return (job.all_probes ? 20 : 2) * (std::min(products, kMostProducts) + 200 * elements);
}

// A count of compute units tells AMD's GPUs apart, and says nothing about any other.
bool is_for_another_gpu(const TuningRow& row, const std::string& arch) {
  return !arch.empty() && !row.arch.empty() && row.arch != arch &&
         (!row.arch_from_count || arch.starts_with("gfx"));
}

// Rounding and special values are a kernel's own whatever the shape, so each kernel meets every
// probe once: at the least of its rows that fills a tile of 16. At `quick`, each contract does.
// Races show under load, so each kernel's largest row is marked too.
void choose_probes(std::vector<Job>& jobs, Level level, const Supports& supports) {
  std::map<std::string, Job*> chosen;
  std::map<std::string, Job*> largest;
  const auto rank = [&](Job& job) {
    const Shape& shape = job.row.shape;
    const bool fits =
        fit_shape(shape, find_operation(job.row.kernel).dimensions(), supports) == shape;
    return std::tuple(!fits, job.row.m() < 16, multiply_adds(job.row.shape));
  };
  for (Job& job : jobs) {
    job.all_probes = level == Level::thorough;
    if (!job.skipped.empty()) continue;
    const TuningRow& row = job.row;
    const auto column = [&](const char* name) {
      return row.tuning.contains(name) ? row.tuning.at(name) : "";
    };
    // The subject skips the rows of all counts of compute units but its own.
    const std::string contract =
        fmt::format("{} {} {} {} {}", row.kernel, row.keys, row.aiter_adapter, column("cu_num"),
                    row.atomic_splits);
    const std::string kernel = column("json").empty() ? row.origin.kernel_name : column("json");
    job.row.origin.group =
        fmt::format("{:016x}", checksum(level == Level::quick ? contract : contract + kernel));
    Job*& best = chosen[row.origin.group];
    if (best == nullptr || rank(job) < rank(*best)) best = &job;
    // Where a row names no kernel, the library picks one by its shape.
    job.race_group =
        kernel.empty() ? row.name : fmt::format("{} {} {}", contract, kernel, column("splitK"));
    Job*& most = largest[job.race_group];
    if (most == nullptr || multiply_adds(row.shape) > multiply_adds(most->row.shape)) most = &job;
  }
  for (const auto& entry : largest) entry.second->is_largest = true;
  for (const auto& entry : chosen) entry.second->all_probes = true;
}

// Paths are left out, since each machine may have its own.
std::string digest_of(Options options, const std::vector<Job>& jobs) {
  for (std::string* path : {&options.plugin, &options.impl, &options.profile}) {
    *path = std::filesystem::path(*path).filename();
  }
  options.device.clear();
  options.timeout = 0;
  std::string text = fmt::format("{} {}", version(), options.arguments({}));
  for (const Job& job : jobs) {
    Keys tuning = job.row.tuning;
    tuning.erase("file");
    text += fmt::format("{} {} {} {}\n", job.row.name, job.row.kernel, job.row.keys, tuning);
  }
  return fmt::format("{}:{:016x}", jobs.size(), checksum(text));
}

// The largest first, each to the shard with the least work so far.
std::vector<Job> jobs_of(const Shard& shard, const std::vector<Job>& all) {
  std::vector<size_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return work_of(all[i]); });
  std::vector<double> loads(shard.count);
  std::vector<size_t> own;
  for (const size_t i : order) {
    const auto least = std::ranges::min_element(loads);
    *least += work_of(all[i]);
    if (least - loads.begin() + 1 == shard.index) own.push_back(i);
  }
  std::ranges::sort(own);
  std::vector<Job> jobs;
  for (const size_t i : own) jobs.push_back(all[i]);
  return jobs;
}

}  // namespace

Verdict Job::blank_verdict(const std::string& arch) const {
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

Table tables_of(const Options& options) {
  const std::string& kernel = options.request.kernel;
  return read_tables(options.paths, {kernel.empty() ? "" : find_operation(kernel).name(),
                                     options.tp, options.between});
}

SweepPlan plan_sweep(const Options& options, Table table) {
  const std::string& arch = options.request.arch;
  SweepPlan plan{{}, table.warnings, options.shard};
  for (const std::string& name : options.only) {
    if (std::ranges::count(table.rows, name, &TuningRow::name) > 0) continue;
    throw Error(fmt::format("no row is the case '{}': --list shows their names", name));
  }
  for (TuningRow& row : table.rows) {
    if (options.shapes_only) {
      row.forget_kernel();
      row.arch.clear();
    }
    row.origin.for_another_gpu = is_for_another_gpu(row, arch);
    const std::string skipped =
        row.origin.for_another_gpu
            ? fmt::format("it is for {} (--shapes-only runs it here)", row.arch)
            : row.unsupported;
    plan.jobs.push_back({std::move(row), skipped});
  }
  Supports supports = options.request.supports;
  for (auto& entry : supports.dimensions) entry.second = narrowed(entry.second, 1);
  choose_probes(plan.jobs, options.request.level, supports);
  std::erase_if(plan.jobs, [&](const Job& job) {
    return !options.only.empty() && std::ranges::count(options.only, job.row.name) == 0;
  });
  if (plan.shard) {
    plan.shard->plan = digest_of(options, plan.jobs);
    plan.jobs = jobs_of(*plan.shard, plan.jobs);
  }
  return plan;
}

void sort_by_row(std::vector<Verdict>& verdicts) {
  std::ranges::stable_sort(verdicts, {}, [](const Verdict& one) {
    const TableRow row = one.row.value_or(TableRow());
    return std::tuple(row.file, row.line, Shape(one.shape.rbegin(), one.shape.rend()), one.name);
  });
}

std::optional<size_t> cases_in(const std::string& plan) {
  size_t count = 0;
  const auto [end, error] = std::from_chars(plan.data(), plan.data() + plan.size(), count);
  return error == std::errc() && *end == ':' ? std::optional(count) : std::nullopt;
}

}  // namespace fp8check::cli
