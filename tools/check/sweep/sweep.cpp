#include "sweep/sweep.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "core/contract.h"
#include "core/plan.h"
#include "io/sources.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "judge/one_recipe.h"
#include "run/case_runner.h"
#include "run/check_run.h"
#include "run/picked_keys.h"
#include "run/subjects.h"
#include "sweep/plan.h"
#include "sweep/tables/row_keys.h"

namespace fp8check {
namespace {

constexpr const char* kShapeAlone =
    "the kernel under test does not say which kernel it ran, so this tested the row's shape, and "
    "not its kernel";
constexpr const char* kShapesAlone =
    "rows were tested at their shapes alone: the kernel under test does not say which kernel it "
    "ran";

OpenSubject& subject_for(const TuningRow& row, const RunOptions& options, Subjects& subjects) {
  return subjects.of(row.kernel, options.request.arch,
                     options.subject.impl == "aiter" ? row.aiter_adapter : "");
}

// The user's keys come first, then the row's, and then the adapter's.
Request request_for(const TuningRow& row, Request request, const OpenSubject& opened) {
  request.kernel = row.kernel;
  request.arch = opened.subject.arch();
  request.shapes = {shape_text(row.shape)};
  request.keys.merge(Keys(row.keys));
  request.keys.merge(Keys(opened.keys));
  request.level = Level::quick;
  request.supports = opened.supports;
  contract_of(request);  // it throws for bad usage
  return request;
}

// What the row's own kernel needs, and the request leaves open.
Keys keys_of_kernel(const TuningRow& row, const Request& request) {
  const Case contract = contract_of(request);
  Keys keys = aiter_row_keys(row.tuning, contract.arch, value_or(contract.keys, "out_dtype"));
  // --kernel may have made the row one of an operation that lacks some.
  const Names valid = names_in(find_operation(row.kernel).keys(arch_of(contract)));
  std::erase_if(keys, [&](const auto& entry) {
    return request.keys.contains(entry.first) || std::ranges::count(valid, entry.first) == 0;
  });
  return keys;
}

std::string passes_as_the_rows_kernel(const Keys& keys) {
  std::string note =
      "it passes with the looser contract of the row's kernel, such as atomic adds, which are "
      "allowed only if it says that it ran that kernel, or with";
  for (const auto& [key, value] : keys) note += fmt::format(" --set {}={}", key, value);
  return note;
}

// Bad usage is reported before any row runs.
void check_requests(const SweepPlan& plan, const RunOptions& options, Subjects& subjects) {
  std::map<std::string, Request> by_kernel;
  for (const PlannedRow& planned : plan.rows) {
    if (!planned.skipped.empty()) continue;
    by_kernel[planned.row.kernel] =
        request_for(planned.row, options.request, subject_for(planned.row, options, subjects));
  }
  if (options.request.supports.waived.empty() || by_kernel.empty()) return;
  Names kinds;
  for (auto& [kernel, request] : by_kernel) {
    request.shapes.clear();
    std::ranges::copy(probe_kinds(request), std::back_inserter(kinds));
  }
  for (const std::string& kind : options.request.supports.waived) find_name("probe", kind, kinds);
}

// Every row gets these kinds of probe, and is not judged without them.
bool is_essential(const std::string& probe) { return probe == "positions" || probe == "realistic"; }

// Throws Error if the row's shape is not taken.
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

// The one verdict of a row. It shows the first probe that failed, and keeps the faults of them all.
Verdict row_verdict(std::vector<Verdict> parts) {
  hold_to_one_recipe(parts);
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

bool another_ran(const TuningRow& row, const Verdict& verdict) {
  const std::string& own = row.origin.kernel_name;
  return !own.empty() && !verdict.picked.empty() && verdict.picked != own;
}

class Sweeper {
 public:
  Sweeper(const RunOptions& options, const SweepOptions& sweep, CheckRun& run)
      : options_(options), sweep_(sweep), run_(run) {}

  Verdict judge(const PlannedRow& planned, OpenSubject& opened) {
    const TuningRow& row = planned.row;
    // Our own back ends have one kernel, and take no freedom from a row.
    const Keys own = options_.subject.is_built_in()
                         ? Keys()
                         : keys_of_kernel(row, request_for(row, options_.request, opened));
    // What a row was chosen for passes to its kernel's next row, if it is skipped or crashes.
    const bool all_probes = planned.all_probes || unprobed_.contains(row.origin.group);
    const bool thorough = options_.request.level == Level::thorough;
    const Effort effort{thorough || planned.is_largest || !raced_.contains(planned.race_group),
                        thorough};
    Verdict verdict = run(planned, opened, own, all_probes, effort);
    // Only a subject that ran the row's kernel may add as that kernel does, or must round as it
    // does.
    if (!own.empty() && verdict.method && verdict.picked.empty()) {
      const bool passed = verdict.status == Status::pass;
      verdict = run(planned, opened, {}, all_probes, effort);
      if (passed && verdict.status == Status::fail) {
        verdict.notes.push_back(passes_as_the_rows_kernel(own));
      }
    }
    RunOptions again = options_;
    again.only = {row.name};
    if (all_probes && !planned.all_probes) again.request.level = Level::thorough;
    verdict.repeat = again.command_line(sweep_.arguments(again));
    const bool finished = verdict.method && verdict.status != Status::skipped &&
                          std::ranges::count(verdict.failures, Names{kCrash}) == 0;
    if (verdict.row) verdict.row->all_probes = finished && all_probes;
    if (finished) {
      raced_.insert(planned.race_group);
      unprobed_.erase(row.origin.group);
    } else if (all_probes) {
      unprobed_.insert(row.origin.group);
    }
    if (!row.origin.kernel_name.empty() && verdict.method && verdict.picked.empty()) {
      verdict.notes.emplace_back(kShapeAlone);
      Names& warnings = run_.report().warnings;
      if (std::ranges::count(warnings, kShapesAlone) == 0) {
        warnings.emplace(warnings.begin(), kShapesAlone);
      }
    }
    return verdict;
  }

 private:
  // `effort` is for the realistic probe. A failure does not end a row, since it may be a known
  // one. A probe that another kernel ran does.
  Verdict run(const PlannedRow& planned, OpenSubject& opened, const Keys& own, bool all_probes,
              const Effort& effort) {
    const TuningRow& row = planned.row;
    Request request = request_for(row, options_.request, opened);
    request.keys.merge(Keys(own));
    // Where the row names no kernel, an adapter's library picks one.
    Case contract = contract_of(request);
    contract.tuning = row.tuning;
    request.keys.merge(picked_keys(opened.subject, contract, row.shape));
    const auto unjudged = [&](Status status, const std::string& why) {
      Verdict verdict = planned.blank_verdict(request.arch);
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
        // The row's keys hold, and so a failure does, only if the subject says what it picked.
        Verdict& ran = parts.emplace_back(
            run_.run(opened.subject, *made, request.supports, "", !has_failed && own.empty()));
        if (!has_failed && !own.empty() && !ran.picked.empty()) {
          shrink(opened.subject, *made, request.supports, ran);
        }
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
            Status::not_run, "this row's kernel did not run: the library picked " + part.picked +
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

  void shrink(Subject& subject, const Case& failed, const Supports& supports, Verdict& verdict) {
    if (options_.failures.empty() || !verdict.shrunk.empty() ||
        !is_worth_shrinking(verdict, run_.report().cases)) {
      return;
    }
    shrink_and_save(subject, failed, supports, options_.failures, verdict);
  }

  const RunOptions& options_;
  const SweepOptions& sweep_;
  CheckRun& run_;
  std::set<std::string> raced_, unprobed_;  // groups of rows
};

// M, N and K: of one matrix of a batch, or of an expert's first product.
Shape product_of(const TuningRow& row) {
  if (!row.is_matrix_product()) return {row.length("M"), 2 * row.length("I"), row.length("H")};
  return {row.length("M"), row.length("N"), row.length("K")};
}

}  // namespace

Verdict judge_row(const PlannedRow& planned, const RunOptions& options, OpenSubject& opened,
                  CheckRun& run) {
  RunOptions swept = options;
  swept.request.checkpoint.clear();
  swept.request.kernel.clear();  // to a sweep, it means to run the table's shapes as that operation
  SweepOptions sweep;
  sweep.tables = {planned.row.origin.file};
  return Sweeper(swept, sweep, run).judge(planned, opened);
}

Report run_sweep(RunOptions options, const SweepOptions& sweep, const Environment& environment) {
  std::string& arch = options.request.arch;
  arch = canonical_arch(arch);
  const TuningTable table = tables_of(options, sweep);
  if (!options.subject.is_named()) options.subject.backend = "device";
  const std::string& impl = options.subject.impl;
  Subjects subjects(options.subject, environment);
  CheckRun run(options, environment.observer);
  Report& report = run.report();
  // The first subject to be opened decides the arch, if the user did not.
  const auto first = std::ranges::find(table.rows, "", &TuningRow::unsupported);
  if (first != table.rows.end() && (arch.empty() || impl.empty())) {
    const Subject& subject = subject_for(*first, options, subjects).subject;
    arch = subject.arch();
    report.subject = subject.new_report().subject;
  }
  SweepPlan plan = plan_sweep(options, sweep, table);
  check_requests(plan, options, subjects);
  std::ranges::stable_partition(plan.rows, &PlannedRow::all_probes);

  run.describe_request();
  for (const std::string& file : sweep.tables) add_input(report.sources, file, true);
  report.warnings = plan.warnings;
  report.shard = plan.shard;
  run.before_finish = [&](Report&) {
    sort_by_row(report.cases);
    if (impl.empty()) return;
    report.subject = impl;
    // Even a shard whose rows were all skipped says which code it loaded.
    for (const auto& entry : subjects.opened()) {
      report.sources.merge(entry.second.subject.new_report().sources);
    }
  };
  run.repeats_all = false;
  run.run_again = [&](const RunOptions& again, const RunObserver& observer) {
    Environment observed = environment;
    observed.observer = observer;
    SweepOptions unsharded = sweep;
    unsharded.shard.reset();
    return run_sweep(again, unsharded, observed);
  };
  Sweeper sweeper(options, sweep, run);
  return run.judge_each(plan.rows.size(), Suites::one_for_each_case, [&](size_t i) {
    const PlannedRow& planned = plan.rows[i];
    return planned.skipped.empty()
               ? sweeper.judge(planned, subject_for(planned.row, options, subjects))
               : planned.blank_verdict(arch);
  });
}

Report list_sweep(RunOptions options, const SweepOptions& sweep) {
  options.request.arch = canonical_arch(options.request.arch);
  const SweepPlan plan = plan_sweep(options, sweep, tables_of(options, sweep));
  Report listed;
  listed.warnings = plan.warnings;
  for (const PlannedRow& planned : plan.rows) {
    listed.cases.push_back(planned.blank_verdict(options.request.arch));
    listed.cases.back().shape = product_of(planned.row);
  }
  return listed;
}

}  // namespace fp8check
