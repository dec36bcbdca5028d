#include "sweep.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/contract.h"
#include "core/plan.h"
#include "io/file.h"
#include "io/sources.h"
#include "io/text.h"
#include "overwrite.h"
#include "recorder.h"
#include "row_probes.h"
#include "run/case_runner.h"
#include "subjects.h"
#include "sweep_plan.h"

namespace fp8check::cli {
namespace {

constexpr const char* kShapeAlone =
    "the subject does not say which kernel it ran, so this tested the row's shape, and not its "
    "kernel";
constexpr const char* kShapesAlone =
    "rows were tested at their shapes alone: the subject does not say which kernel it ran";
constexpr const char* kNoAtomics =
    "it passes with the row's atomic adds, which are allowed only if it says that it ran the "
    "row's kernel, or with --set partials=TYPE";

// The subjects of a sweep, which may span operations and adapters.
class Subjects {
 public:
  struct Opened {
    Subject subject;
    Request request;  // with an adapter's keys and limits, and none of the user's keys
  };

  // The first to be opened decides the arch in `options`, if the user did not.
  Subjects(Options& options, PythonSide& python) : options_(options), python_(python) {}

  Opened& of(const TuningRow& row) {
    Options own = options_;
    if (own.impl == "aiter" && !row.aiter_adapter.empty()) own.impl = row.aiter_adapter;
    const Names key{own.impl, own.impl.empty() ? "" : row.kernel};
    if (const auto found = opened_.find(key); found != opened_.end()) return found->second;
    Request request = own.request;
    request.kernel = row.kernel;
    request.keys.clear();
    const Subject subject = open_subject(own, python_, request);
    options_.request.arch = request.arch;
    return opened_.try_emplace(key, Opened{subject, request}).first->second;
  }

 private:
  Options& options_;
  PythonSide& python_;
  std::map<Names, Opened> opened_;
};

// The user's keys come first, then the row's, and then the adapter's.
Request request_for(const TuningRow& row, const Options& options, Request request,
                    bool own_kernel) {
  Keys keys = options.request.keys;
  keys.merge(Keys(row.keys));
  keys.merge(request.keys);
  request = {row.kernel, request.arch,    {fmt::to_string(fmt::join(row.shape, "x"))},
             keys,       Level::quick,    request.seed,
             {},         request.supports};
  const Case contract = with_complete_contract({"", row.kernel, request.arch, keys, {}, {}});
  if (own_kernel && row.atomic_splits > 1) {
    request.keys.merge(Keys{{"partials", contract.keys.at("out_dtype")},
                            {"splits", std::to_string(row.atomic_splits)},
                            {"deterministic", "false"}});
  }
  return request;
}

// Bad usage is reported before any row runs.
void check_requests(const SweepPlan& plan, const Options& options, Subjects& subjects) {
  std::map<std::string, Request> by_kernel;
  for (const Job& job : plan.jobs) {
    if (!job.skipped.empty()) continue;
    by_kernel[job.row.kernel] = request_for(job.row, options, subjects.of(job.row).request, false);
  }
  if (options.request.supports.waived.empty() || by_kernel.empty()) return;
  Names kinds;
  for (auto& [kernel, request] : by_kernel) {
    request.shapes.clear();
    std::ranges::copy(probe_kinds(request), std::back_inserter(kinds));
  }
  for (const std::string& kind : options.request.supports.waived) find_name("probe", kind, kinds);
}

bool another_ran(const TuningRow& row, const Verdict& verdict) {
  const std::string& own = row.origin.kernel_name;
  return !own.empty() && !verdict.picked.empty() && verdict.picked != own;
}

class Sweeper {
 public:
  Sweeper(const Options& options, Subjects& subjects, Recorder& recorder)
      : options_(options), subjects_(subjects), recorder_(recorder) {}

  Verdict judge(const Job& job) {
    const TuningRow& row = job.row;
    // Our own back ends have one kernel, and take no freedom from a row.
    const bool may_pick = !options_.plugin.empty() || !options_.impl.empty();
    // What a row was chosen for passes to its kernel's next row, if it is skipped or crashes.
    const bool all_probes = job.all_probes || unprobed_.contains(row.origin.group);
    const bool thorough = options_.request.level == Level::thorough;
    const Effort effort{thorough || job.is_largest || !raced_.contains(job.race_group), thorough};
    Verdict verdict = run(job, may_pick, all_probes, effort);
    // Only a subject that ran the row's kernel may add as that kernel does.
    if (may_pick && row.atomic_splits > 1 && verdict.status == Status::pass &&
        verdict.picked.empty()) {
      verdict = run(job, false, all_probes, effort);
      if (verdict.status == Status::fail) verdict.notes.emplace_back(kNoAtomics);
    }
    Options again = options_;
    if (all_probes && !job.all_probes) again.request.level = Level::thorough;
    verdict.repeat = again.repeating(row.name);
    const bool finished = verdict.method && verdict.status != Status::skipped &&
                          std::ranges::count(verdict.failures, Names{kCrash}) == 0;
    if (verdict.row) verdict.row->all_probes = finished && all_probes;
    if (finished) {
      raced_.insert(job.race_group);
      unprobed_.erase(row.origin.group);
    } else if (all_probes) {
      unprobed_.insert(row.origin.group);
    }
    if (!row.origin.kernel_name.empty() && verdict.method && verdict.picked.empty()) {
      verdict.notes.emplace_back(kShapeAlone);
      Names& warnings = recorder_.report().warnings;
      if (std::ranges::count(warnings, kShapesAlone) == 0) {
        warnings.emplace(warnings.begin(), kShapesAlone);
      }
    }
    return verdict;
  }

 private:
  // `effort` is for the realistic probe. A failure does not end a row, since it may be a known
  // one. A probe that another kernel ran does.
  Verdict run(const Job& job, bool own_kernel, bool all_probes, const Effort& effort) {
    const TuningRow& row = job.row;
    auto& [subject, opened] = subjects_.of(row);
    const Request request = request_for(row, options_, opened, own_kernel);
    const auto unjudged = [&](Status status, const std::string& why) {
      Verdict verdict = job.blank_verdict(request.arch);
      verdict.status = status;
      verdict.notes = {why};
      return verdict;
    };
    std::vector<PlannedCase> probes;
    try {
      probes = probes_of(row, request, all_probes);
    } catch (const Error& error) {  // the contract is valid, so it is this shape that is not taken
      return unjudged(Status::skipped, error.what());
    }
    std::vector<Verdict> parts;
    std::string picked;
    int64_t multiply_adds = 0;
    for (const PlannedCase& probe : probes) {
      // If the row's first kind of probe is refused throughout, so is the row.
      const auto is_refusal = [](const Verdict& part) {
        return !part.method && !part.refused.empty();
      };
      if (probe.probe != probes.front().probe && is_essential(probes.front().probe) &&
          std::ranges::all_of(parts, is_refusal)) {
        break;
      }
      const bool has_failed = std::ranges::count(parts, Status::fail, &Verdict::status) > 0;
      std::optional<Case> made;
      try {
        made = probe.make();
        made->name = row.name;
        made->tuning = row.tuning;
        if (made->effort.seeks_races) made->effort = effort;
        parts.push_back(recorder_.run(subject, *made, request.supports,
                                      options_.repeating(row.name), !has_failed));
      } catch (const std::bad_alloc&) {
        parts.push_back(unjudged(Status::not_run, "out of memory"));
      } catch (const Unavailable& error) {
        parts.push_back(unjudged(Status::not_run, error.what()));
      } catch (const Error& error) {
        if (made) throw;
        parts.push_back(unjudged(Status::not_run, error.what()));
      }
      Verdict& part = parts.back();
      // The row's contract is not that kernel's, so not even a failure counts.
      if (another_ran(row, part)) {
        Verdict other = unjudged(
            Status::not_run, "this row's kernel did not run: the subject picked " + part.picked +
                                 (part.status == Status::fail ? ", which failed" : ""));
        other.picked = part.picked;
        other.ran_on = part.ran_on;
        other.shrunk = part.shrunk;
        return other;
      }
      multiply_adds += part.multiply_adds;
      if (part.method) picked = part.picked;
      if (part.status == Status::pass) part.notes.clear();  // they are about that probe's data
      if (part.status == Status::fail) part.notes.push_back("the probe was " + probe.name);
      if (part.status == Status::not_run) break;
    }
    Verdict verdict = row_verdict(parts);
    verdict.shape = row.shape;
    verdict.row = row.origin;
    verdict.row->for_another_gpu = parts.front().row.value_or(TableRow()).for_another_gpu;
    verdict.picked = picked;
    verdict.multiply_adds = multiply_adds;
    return verdict;
  }

  const Options& options_;
  Subjects& subjects_;
  Recorder& recorder_;
  std::set<std::string> raced_, unprobed_;  // groups of rows
};

Options with_known_arch(Options options) {
  std::string& arch = options.request.arch;
  if (!arch.empty()) arch = find_arch(arch).name;
  return options;
}

// M, N and K: of one matrix of a batch, or of an expert's first product.
Shape product_of(const Shape& shape) {
  if (shape.size() == 5) return {shape[0], 2 * shape[2], shape[1]};
  return {shape.end() - 3, shape.end()};
}

void print_list(const Report& listed) {
  for (const Verdict& verdict : listed.cases) {
    const TableRow row = verdict.row.value_or(TableRow());
    std::string line =
        fmt::format("{}:{}: {} {}", row.file, row.line, verdict.kernel, verdict.name);
    if (!row.kernel_name.empty()) line += ' ' + row.kernel_name;
    if (verdict.status == Status::skipped) line += " (skipped: " + verdict.notes[0] + ')';
    fmt::print("{}\n", printable(line));
  }
  for (const std::string& warning : listed.warnings)
    fmt::print("warning: {}\n", printable(warning));
  fmt::print("{} cases, of which {} would be skipped; nothing was run\n", listed.cases.size(),
             std::ranges::count(listed.cases, Status::skipped, &Verdict::status));
}

}  // namespace

Report sweep(const Options& given, PythonSide& python) {
  Options options = with_known_arch(given);
  const Table table = tables_of(options);
  if (!options.ray.empty()) return sweep_on_ray(options, python);
  if (options.plugin.empty() && options.impl.empty() && options.backend == "auto") {
    options.backend = "device";
  }
  Subjects subjects(options, python);
  const auto first = std::ranges::find(table.rows, "", &TuningRow::unsupported);
  if (first != table.rows.end() && (options.request.arch.empty() || options.impl.empty())) {
    subjects.of(*first);
  }
  SweepPlan plan = plan_sweep(options, table);
  check_requests(plan, options, subjects);
  std::ranges::stable_partition(plan.jobs, &Job::all_probes);

  Recorder recorder(options, plan.jobs.size());
  Report& report = recorder.report();
  recorder.describe(options.request);
  for (const std::string& file : options.paths) add_input(report.sources, file, true);
  report.warnings = plan.warnings;
  report.shard = plan.shard;
  if (options.impl.empty() && first != table.rows.end()) {
    report.subject = subjects.of(*first).subject.new_report().subject;
  }
  Sweeper sweeper(options, subjects, recorder);
  for (const Job& job : plan.jobs) {
    recorder.add(job.skipped.empty() ? sweeper.judge(job)
                                     : job.blank_verdict(options.request.arch));
    recorder.end_suite();
  }
  if (!options.impl.empty()) report.subject = options.impl;
  sort_by_row(report.cases);
  return recorder.finish();
}

void list_sweep(const Options& given) {
  if (given.json != "-") check_report_path(given.json, given);
  const Options options = with_known_arch(given);
  const SweepPlan plan = plan_sweep(options, tables_of(options));
  Report listed;
  listed.warnings = plan.warnings;
  for (const Job& job : plan.jobs) {
    listed.cases.push_back(job.blank_verdict(options.request.arch));
    listed.cases.back().shape = product_of(job.row.shape);
  }
  if (options.json == "-") return fmt::print("{}", listed.to_json());
  print_list(listed);
  if (!options.json.empty()) write_file(options.json, {listed.to_json()});
}

}  // namespace fp8check::cli
