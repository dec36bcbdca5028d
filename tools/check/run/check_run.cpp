#include "run/check_run.h"

#include <fmt/ranges.h>

#include <span>
#include <utility>

#include "core/checkpoint.h"
#include "core/plan.h"
#include "core/supports.h"
#include "fast/parallel.h"
#include "io/text.h"
#include "judge/one_recipe.h"
#include "report/coverage.h"
#include "run/case_runner.h"
#include "run/kernel_host.h"
#include "run/large_cases.h"
#include "run/paths.h"
#include "run/picked_keys.h"
#include "run/subjects.h"

namespace fp8check {
namespace {

std::set<std::string> names_of_failures(const Report& report) {
  std::set<std::string> names;
  for (const Verdict& verdict : report.cases) {
    if (verdict.status == Status::fail) names.insert(verdict.name);
  }
  return names;
}

// The first such case of the level `quick`.
std::optional<PlannedCase> realistic_case(Request request) {
  request.level = Level::quick;
  const std::vector<PlannedCase> all = plan(request);
  const auto found = std::ranges::find(all, "realistic", &PlannedCase::probe);
  return found == all.end() ? std::nullopt : std::optional(*found);
}

}  // namespace

CheckRun::CheckRun(RunOptions options, RunObserver observer)
    : options_(std::move(options)), observer_(std::move(observer)) {
  report_.scope.chosen_cases = !options_.only.empty();
}

Report CheckRun::judge_each(size_t count, Suites suites,
                            const std::function<std::optional<Verdict>(size_t)>& judge) {
  judge_all(count, suites, judge);
  return finish();
}

Report CheckRun::run_plan(Subject& subject, const std::vector<PlannedCase>& cases,
                          const Amend& amend) {
  describe(subject);
  describe_request();
  return judge_each(cases.size(), Suites::shared, [&](size_t i) {
    return run_planned(subject, cases[i], options_.repeating_case(cases[i].name), amend);
  });
}

Report CheckRun::run_check(Subject& subject, std::vector<PlannedCase> cases,
                           const TableRunner& tables, const Amend& amend) {
  repeats_all = options_.only.empty() && !options_.fail_fast;
  run_again = [&](const RunOptions& again, const RunObserver& observer) {
    return repeat_check(subject, cases, tables, again, observer);
  };
  if (!options_.only.empty() || !options_.request.shapes.empty()) {
    return run_plan(subject, cases, amend);
  }
  const Scarce scarce = subject.facts().is_emulated ? Scarce::emulation_time : Scarce::memory;
  report_.scope.left_out = leave_out_large_cases(options_.request, scarce, cases);
  describe(subject);
  describe_request();
  FailureBudget budget(options_.request, cases);
  std::vector<PlannedCase> ran;
  size_t passed_over = 0;
  judge_all(cases.size(), Suites::shared, [&](size_t i) -> std::optional<Verdict> {
    const PlannedCase& planned = cases[i];
    if (!budget.allows(planned)) {
      ++passed_over;
      return std::nullopt;
    }
    ran.push_back(planned);
    Verdict verdict = run_planned(subject, planned, options_.repeating_case(planned.name), amend);
    if (verdict.status != Status::skipped) budget.note(planned, is_new_failure(verdict));
    return verdict;
  });
  if (passed_over > 0) {
    report_.warnings.push_back(
        fmt::format("the run left out {} of its plan, since many like them had failed",
                    counted(passed_over, "case")));
  }
  run_second_phase(subject, ran, tables);
  return finish();
}

Report CheckRun::repeat_check(Subject& subject, const std::vector<PlannedCase>& cases,
                              const TableRunner& tables, const RunOptions& again,
                              const RunObserver& observer) const {
  const std::set<std::string> failed = names_of_failures(report_);
  const auto has_failed = [&](const PlannedCase& one) { return failed.contains(one.name); };
  if (repeats_all) {
    std::vector<PlannedCase> anew = plan(again.request);
    std::ranges::stable_partition(anew, has_failed);  // so that wrong keys show at once
    return CheckRun(again, observer).run_check(subject, anew, tables);
  }
  // These keep their data, which another contract might change.
  std::vector<PlannedCase> few;
  for (PlannedCase one : cases) {
    if (!has_failed(one)) continue;
    one.make = [&, make = one.make] {
      return with_keys_added(make(), options_.request.keys, again.request.keys);
    };
    few.push_back(one);
  }
  if (few.empty()) return {};
  // That data may show less under the new keys, so the cases that those keys plan must pass too.
  std::ranges::copy_if(listed_cases(again.request), std::back_inserter(few), has_failed);
  if (const auto realistic = realistic_case(again.request); realistic && !has_failed(*realistic)) {
    few.push_back(*realistic);
  }
  return CheckRun(again, observer).run_plan(subject, few);
}

void CheckRun::look_for_passing_keys() {
  const auto is_new = [&](const Verdict& verdict) { return is_new_failure(verdict); };
  // No key makes it legal to crash, or to write out of bounds.
  const auto is_hopeless = [&](const Verdict& verdict) {
    return is_new(verdict) &&
           (std::ranges::count(verdict.failures, Names{kCrash}) > 0 ||
            std::ranges::count(verdict.confirmed, name_of(FaultKind::out_of_bounds)) > 0);
  };
  if (std::ranges::none_of(report_.cases, is_new) ||
      std::ranges::any_of(report_.cases, is_hopeless))
    return;
  report_.passes_with = find_passing_keys(kept_, [&](const Keys& added, KeptCases& kept) {
    RunOptions again = options_;
    for (const auto& [key, value] : added) again.request.keys[key] = value;
    const std::set<std::string> failed = names_of_failures(report_);
    if (!repeats_all) again.only.assign(failed.begin(), failed.end());
    again.fail_fast = true;
    again.failures.clear();
    again.trial = &kept;
    const Report report = run_again(again, [&](const Report&, size_t, const std::string& name) {
      if (!name.empty()) announce(name);
    });
    const auto count = [&](Status status) {
      return std::ranges::count(report.cases, status, &Verdict::status);
    };
    // A kernel that refuses the keys where it failed has not passed there.
    const auto fails_or_refuses = [&](const Verdict& verdict) {
      return is_new(verdict) || (!verdict.method && failed.contains(verdict.name));
    };
    const bool passes =
        std::ranges::none_of(report.cases, fails_or_refuses) && count(Status::not_run) == 0;
    return passes ? count(Status::pass) : 0;
  });
  if (report_.passes_with) report_.passes_with->whole = repeats_all;
}

void CheckRun::keep(const Case& judged, const Keys& given, const Verdict& verdict) {
  if (verdict.status == Status::fail && !is_new_failure(verdict)) return;
  if (options_.trial != nullptr) {
    options_.trial->offer(judged, given, verdict);
  } else if (run_again) {
    kept_.offer(judged, given, verdict);
  }
}

void CheckRun::judge_all(size_t count, Suites suites,
                         const std::function<std::optional<Verdict>(size_t)>& judge) {
  total_ = count;
  size_t done = 0;
  for (; done < total_ && !stopped_; ++done) {
    if (std::optional<Verdict> verdict = judge(done)) add(std::move(*verdict));
    if (suites == Suites::one_for_each_case) end_suite();
  }
  is_cut_short_ = done < total_;
}

Verdict CheckRun::run_planned(Subject& subject, const PlannedCase& planned,
                              const std::string& repeat, const Amend& amend) {
  Case made = planned.make();
  if (is_raced(made.effort)) raced_.insert(planned.name);
  Verdict verdict = run(subject, made, options_.request.supports, repeat);
  if (verdict.shape.empty()) verdict.shape = planned.shape;  // it was refused, or crashed
  if (amend) amend(made, verdict);
  return verdict;
}

void CheckRun::run_second_phase(Subject& subject, const std::vector<PlannedCase>& cases,
                                const TableRunner& tables) {
  const auto names_paths = [](const Verdict& verdict) { return !verdict.paths.empty(); };
  const bool has_paths = std::ranges::any_of(report_.cases, names_paths);
  const bool has_tables = tables && !subject.facts().tables.empty();
  const auto run_extra = [&](const ExtraCase& extra) {
    RunOptions again = options_;
    again.request = extra.request;
    add(run_planned(subject, extra.planned, again.repeating_case(extra.planned_as), {}));
    return !stopped_;
  };
  if (has_paths && !stopped_) {
    report_.scope.follow_ups.push_back(
        follow_paths(options_.request, cases, raced_, report_, run_extra));
  }
  end_suite();
  if (has_tables && !stopped_) tables(options_, subject, *this);
  is_cut_short_ = is_cut_short_ || (stopped_ && (has_paths || has_tables));
}

bool CheckRun::is_new_failure(const Verdict& verdict) const {
  return verdict.status == Status::fail && !options_.known.expects(verdict);
}

void CheckRun::add(Verdict verdict) {
  stopped_ = options_.fail_fast && is_new_failure(verdict);
  report_.cases.push_back(std::move(verdict));
  announce("");
}

Report CheckRun::finish() {
  end_suite();
  if (before_finish) before_finish(report_);
  measure_scope(report_, options_.request.profile);
  if (is_cut_short_) {
    const size_t done = report_.cases.size();
    report_.cases.push_back(not_run(
        std::string(kUnfinished),
        fmt::format("the run stopped at its first failure, as asked, after {}; its plan has {}",
                    counted(done, "case"), total_)));
  }
  add_gaps(report_);
  look_for_passing_keys();
  return report_;
}

Verdict CheckRun::run(Subject& subject, Case& inputs, const Supports& supports,
                      const std::string& repeat, bool shrinks) {
  describe(subject);
  announce(inputs.name);
  // A planned case has every key, though the request stated only some.
  const Keys given = options_.request.kernel.empty() ? inputs.keys : options_.request.keys;
  Verdict verdict =
      run_with_picked_keys(subject, options_.request, inputs, supports, report_.warnings);
  keep(inputs, given, verdict);
  verdict.repeat = repeat;
  describe(subject);  // a call may load more libraries
  report_.scope.supports.merge(limits_of(supports));
  if (verdict.status != Status::fail || options_.failures.empty()) return verdict;
  if (options_.most_saved_whole > 0) {
    const bool is_wanted =
        failures_++ < options_.most_saved_whole || is_worth_shrinking(verdict, report_.cases);
    shrinks = is_wanted && save_whole(subject, inputs, verdict);
  }
  if (shrinks && is_worth_shrinking(verdict, report_.cases)) {
    shrink_and_save(subject, inputs, supports, options_.failures, verdict);
  }
  return verdict;
}

bool CheckRun::save_whole(const Subject& subject, const Case& failed, Verdict& verdict) const {
  RunOptions again = options_;
  again.request.keys.clear();  // the file holds them
  // A saved case keeps its shape, so only this limit matters to the command that repeats it.
  std::erase_if(again.subject.supports, [](const auto& limit) { return limit.first != "strided"; });
  // If no command can name the function, its wrong outputs can still be judged again.
  const bool verifies = again.subject.impl.empty() && verdict.wrong > 0;
  if (again.subject.impl.empty()) again.subject.impl = "MODULE:FUNCTION";
  if (verifies) again.subject = {};
  try {
    const std::string identity = fmt::format("{} {}", options_.test, options_.request.seed);
    verdict.repeat = again.repeating_file(
        verifies ? "verify" : "run",
        save_failure(failed, subject, options_.failures, failed.name, identity));
    return true;
  } catch (const Error& error) {
    verdict.repeat = fmt::format("not possible, as the case could not be saved: {}", error.what());
    return false;
  }
}

void CheckRun::announce(const std::string& name) const {
  // The second phase does not know how many cases it will run.
  const size_t started = report_.cases.size() + (name.empty() ? 0 : 1);
  if (observer_) observer_(report_, std::max(total_, started), name);
}

void CheckRun::describe(const Subject& subject) {
  Report own = subject.new_report();
  report_.subject = own.subject;
  if (!own.device.empty()) report_.device = own.device;
  own.versions.merge(report_.versions);
  report_.versions = own.versions;
  report_.sources.merge(own.sources);
  for (const std::string& warning : own.warnings) {
    if (std::ranges::count(report_.warnings, warning) == 0) report_.warnings.push_back(warning);
  }
}

void CheckRun::end_suite() {
  const std::span suite =
      std::span(report_.cases).subspan(std::exchange(suite_start_, report_.cases.size()));
  hold_to_one_recipe(suite);
  for (Verdict& verdict : suite) {
    if (verdict.status != Status::fail) verdict.repeat.clear();
  }
}

void CheckRun::describe_request() {
  const Request& request = options_.request;
  report_.seed = request.seed;
  report_.scope.level = name_of(request.level);
  report_.scope.supports.merge(limits_of(request.supports));
  if (report_.scope.chosen_cases) return;
  std::ranges::copy(checkpoint_warnings(request), std::back_inserter(report_.warnings));
}

std::vector<PlannedCase> chosen_cases(const RunOptions& options) {
  std::vector<PlannedCase> all = plan(options.request);
  if (options.only.empty()) return all;
  std::vector<PlannedCase> chosen;
  chosen.reserve(options.only.size());
  for (const std::string& name : options.only) {
    // This is how a failure is repeated, and it may have been a race.
    PlannedCase& one = chosen.emplace_back(all[find_name("case", name, names_in(all))]);
    one.make = [make = one.make] {
      Case made = make();
      made.effort.seeks_races = true;
      made.effort.only_once = false;
      return made;
    };
  }
  return chosen;
}

Report check_planned(RunOptions options, const Environment& environment,
                     const TableRunner& tables) {
  find_operation(options.request.kernel);
  // Bad usage is reported before a missing GPU is, unless the subject has a say in the plan.
  const bool plans_first = !options.request.arch.empty() && options.subject.impl.empty();
  std::vector<PlannedCase> cases;
  if (plans_first) cases = chosen_cases(options);
  Subjects subjects(options.subject, environment);
  Subject& subject = subjects.completing(options.request);
  if (!plans_first) cases = chosen_cases(options);
  return CheckRun(options, environment.observer).run_check(subject, cases, tables);
}

Report verify_case(const RunOptions& options, Case judged) {
  for (const auto& [key, value] : options.request.keys) judged.keys[key] = value;
  CheckRun run(options);
  run.run_again = [&](const RunOptions& again, const RunObserver&) {
    return verify_case(again, judged);
  };
  return run.judge_each(1, Suites::shared, [&](size_t) {
    Verdict verdict = verify(judged);
    run.keep(judged, judged.keys, verdict);
    return verdict;
  });
}

Report list_planned(const RunOptions& options) {
  Report listed;
  listed.seed = options.request.seed;
  listed.scope.level = name_of(options.request.level);
  for (const PlannedCase& planned : chosen_cases(options)) {
    Verdict& verdict = listed.cases.emplace_back();
    verdict.name = planned.name;
    verdict.kernel = find_operation(options.request.kernel).name();
    verdict.arch = canonical_arch(options.request.arch);
    verdict.shape = planned.shape;
    verdict.probes = {planned.probe};
  }
  return listed;
}

Report check(const Request& request, Subject& subject) {
  RunOptions options;
  options.request = request;
  if (request.arch.empty()) options.request.arch = subject.arch();
  return CheckRun(options).run_check(subject, plan(options.request));
}

void set_threads(int threads) {
  if (threads < 0) throw Error("the number of threads cannot be negative");
  fast::limit_threads(threads);
}

}  // namespace fp8check
