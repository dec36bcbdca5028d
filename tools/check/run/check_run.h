// The loop that turns cases into a report, for the command, sweeps, golden files, C++ and Python,
// and how it keeps their failures.
#pragma once

#include <optional>
#include <vector>

#include "run/freedoms.h"
#include "run/options.h"

namespace fp8check {

// A suite is the verdicts of one kernel under one contract. Some faults show only in all of them
// together.
enum class Suites : uint8_t { shared, one_for_each_case };

class CheckRun;

// Runs rows of the tuning tables that a subject names. It is a layer above this one, so a front end
// lends it.
using TableRunner = std::function<void(const RunOptions&, Subject&, CheckRun&)>;

class CheckRun {
 public:
  explicit CheckRun(RunOptions options, RunObserver observer = {});

  // Adds what `judge` returns for each index below `count` to the report, and finishes it.
  Report judge_each(size_t count, Suites suites,
                    const std::function<std::optional<Verdict>(size_t index)>& judge);

  // The same for planned cases, as one suite. `amend` may change each verdict.
  using Amend = std::function<void(Case&, Verdict&)>;
  Report run_plan(Subject& subject, const std::vector<PlannedCase>& cases, const Amend& amend = {});

  // As run_plan(). Unless the user chose the shapes or the cases, a second phase then follows the
  // paths that the subject took, and runs rows of its tables.
  Report run_check(Subject& subject, std::vector<PlannedCase> cases, const TableRunner& tables = {},
                   const Amend& amend = {});

  // The rest are for `judge` and `amend`. This is Subject::run(), with a failure saved and shrunk
  // as the options ask. `repeat` is the command that runs the case again.
  Verdict run(Subject& subject, Case& inputs, const Supports& supports, const std::string& repeat,
              bool shrinks = true);

  // Tells the observer, as run() does by itself.
  void announce(const std::string& name) const;

  // For the second phase. Once the run has stopped, it wants no more verdicts.
  void add(Verdict verdict);
  [[nodiscard]] bool has_stopped() const { return stopped_; }

  // As run() does by itself: shows a judged case to the search for keys with which it would pass.
  void keep(const Case& judged, const Keys& given, const Verdict& verdict);

  void end_suite();
  void skip_the_rest() { total_ = 0; }
  Report& report() { return report_; }

  // Takes the report's seed, level and limits from the request, and its checkpoint's warnings.
  void describe_request();

  // Called once every case is judged, before the report's scope is measured.
  std::function<void(Report&)> before_finish;

  // Repeats the run under other options. If it is set, a failure is tried again with further keys:
  // on the whole run if `repeats_all`, and otherwise on the cases that failed, which `only` names.
  std::function<Report(const RunOptions&, const RunObserver&)> run_again;
  bool repeats_all = true;

 private:
  void judge_all(size_t count, Suites suites,
                 const std::function<std::optional<Verdict>(size_t index)>& judge);
  [[nodiscard]] bool is_new_failure(const Verdict& verdict) const;
  Verdict run_planned(Subject& subject, const PlannedCase& planned, const std::string& repeat,
                      const Amend& amend);
  void run_second_phase(Subject& subject, const std::vector<PlannedCase>& cases,
                        const TableRunner& tables);
  Report repeat_check(Subject& subject, const std::vector<PlannedCase>& cases,
                      const TableRunner& tables, const RunOptions& again,
                      const RunObserver& observer) const;
  void look_for_passing_keys();
  Report finish();
  void describe(const Subject& subject);
  bool save_whole(const Subject& subject, const Case& failed, Verdict& verdict) const;

  RunOptions options_;
  RunObserver observer_;
  Report report_;
  KeptCases kept_;
  size_t total_ = 0;
  size_t suite_start_ = 0;
  int failures_ = 0;
  bool stopped_ = false;         // by fail_fast
  bool is_cut_short_ = false;    // it stopped with something still to do
  std::set<std::string> raced_;  // the planned cases that had the runs for races
};

// The plan's cases, or those that `only` names.
std::vector<PlannedCase> chosen_cases(const RunOptions& options);

// Opens the subject, and runs the plan on it.
Report check_planned(RunOptions options, const Environment& environment,
                     const TableRunner& tables = {});

// The report of one case that holds its outputs. The request's keys override the case's.
Report verify_case(const RunOptions& options, Case judged);

// The plan's cases with no outcome.
Report list_planned(const RunOptions& options);

// Saves a case with the subject's outputs, and returns its path. The name is `stem`, and a digest
// of the subject, the contract and `identity`. Throws Error.
std::string save_failure(Case failed, const Subject& subject, const std::filesystem::path& folder,
                         const std::string& stem, const std::string& identity);

// Whether it is a failure with outputs, and one of the first few that are unlike each other.
bool is_worth_shrinking(const Verdict& verdict, const std::vector<Verdict>& earlier);

// Looks for the smallest part of a case on which the subject still fails in the same way, which may
// be the case itself. Saves it in the folder with the subject's outputs, and sets `verdict.shrunk`.
void shrink_and_save(Subject& subject, const Case& failed, const Supports& supports,
                     const std::filesystem::path& folder, Verdict& verdict);

}  // namespace fp8check
