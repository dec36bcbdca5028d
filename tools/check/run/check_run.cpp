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
#include "run/subjects.h"

namespace fp8check {

CheckRun::CheckRun(RunOptions options, RunObserver observer)
    : options_(std::move(options)), observer_(std::move(observer)) {
  report_.scope.chosen_cases = !options_.only.empty();
}

Report CheckRun::judge_each(size_t count, Suites suites,
                            const std::function<std::optional<Verdict>(size_t)>& judge) {
  total_ = count;
  size_t done = 0;
  for (; done < total_ && !stopped_; ++done) {
    if (std::optional<Verdict> verdict = judge(done)) add(std::move(*verdict));
    announce("");
    if (suites == Suites::one_for_each_case) end_suite();
  }
  end_suite();
  if (before_finish) before_finish(report_);
  measure_scope(report_, options_.request.profile);
  if (done < total_) {
    report_.cases.push_back(
        not_run(std::string(kUnfinished),
                fmt::format("the run stopped at its first failure, as asked, after {} of {}", done,
                            counted(total_, "case"))));
  } else {
    add_gaps(report_);
  }
  return report_;
}

void CheckRun::add(Verdict verdict) {
  stopped_ =
      options_.fail_fast && verdict.status == Status::fail && !options_.known.expects(verdict);
  report_.cases.push_back(std::move(verdict));
}

Report CheckRun::run_plan(Subject& subject, const std::vector<PlannedCase>& cases,
                          const std::function<void(Case&, Verdict&)>& amend) {
  describe(subject);
  describe_request();
  return judge_each(cases.size(), Suites::shared, [&](size_t i) {
    Case made = cases[i].make();
    Verdict verdict =
        run(subject, made, options_.request.supports, options_.repeating_case(made.name));
    if (amend) amend(made, verdict);
    return verdict;
  });
}

Verdict CheckRun::run(Subject& subject, Case& inputs, const Supports& supports,
                      const std::string& repeat, bool shrinks) {
  describe(subject);
  announce(inputs.name);
  Verdict verdict = subject.run(inputs, supports);
  verdict.repeat = repeat;
  describe(subject);  // a call may load more libraries
  report_.scope.supports.merge(limits_of(supports));
  if (verdict.status != Status::fail || options_.failures.empty()) return verdict;
  if (options_.most_saved_whole > 0) {
    shrinks = failures_++ < options_.most_saved_whole && save_whole(subject, inputs, verdict);
  }
  if (shrinks && is_worth_shrinking(verdict, report_.cases)) {
    shrink_and_save(subject, inputs, supports, options_.failures, verdict);
  }
  return verdict;
}

bool CheckRun::save_whole(const Subject& subject, const Case& failed, Verdict& verdict) const {
  RunOptions again = options_;
  again.request.keys.clear();  // the file holds them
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
  if (observer_) observer_(report_, total_, name);
}

void CheckRun::describe(const Subject& subject) {
  Report own = subject.new_report();
  report_.subject = own.subject;
  if (!own.device.empty()) report_.device = own.device;
  own.versions.merge(report_.versions);
  report_.versions = own.versions;
  report_.sources.merge(own.sources);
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
      return made;
    };
  }
  return chosen;
}

Report check_planned(RunOptions options, const Environment& environment) {
  find_operation(options.request.kernel);
  // Bad usage is reported before a missing GPU is, unless the subject has a say in the plan.
  const bool plans_first = !options.request.arch.empty() && options.subject.impl.empty();
  std::vector<PlannedCase> cases;
  if (plans_first) cases = chosen_cases(options);
  Subjects subjects(options.subject, environment);
  Subject& subject = subjects.completing(options.request);
  if (!plans_first) cases = chosen_cases(options);
  return CheckRun(options, environment.observer).run_plan(subject, cases);
}

Report check(const Request& request, Subject& subject) {
  RunOptions options;
  options.request = request;
  if (request.arch.empty()) options.request.arch = subject.arch();
  return CheckRun(options).run_plan(subject, plan(options.request));
}

void set_threads(int threads) {
  if (threads < 0) throw Error("the number of threads cannot be negative");
  fast::limit_threads(threads);
}

}  // namespace fp8check
