#include "run/ledger.h"

#include <span>

#include "core/checkpoint.h"
#include "core/plan.h"
#include "core/supports.h"
#include "judge/one_recipe.h"
#include "report/coverage.h"

namespace fp8check {

void Ledger::add(Verdict verdict) { report_.cases.push_back(std::move(verdict)); }

void Ledger::end_suite() {
  const std::span suite =
      std::span(report_.cases).subspan(std::exchange(suite_start_, report_.cases.size()));
  hold_to_one_recipe(suite);
  for (Verdict& verdict : suite) {
    if (verdict.status != Status::fail) verdict.repeat.clear();
  }
}

void Ledger::describe(const Request& request) {
  report_.seed = request.seed;
  report_.scope.level = name_of(request.level);
  report_.scope.supports.merge(limits_of(request.supports));
  if (report_.scope.chosen_cases) return;
  for (const std::string& warning : checkpoint_warnings(request)) {
    report_.warnings.push_back(warning);
  }
}

Report Ledger::finish() {
  end_suite();
  measure_scope(report_);
  add_gaps(report_);
  return report_;
}

Report Ledger::judge_all(const std::vector<PlannedCase>& cases, const Request& request,
                         const std::function<Verdict(Case&)>& judge) {
  describe(request);
  for (const PlannedCase& planned : cases) {
    Case made = planned.make();
    add(judge(made));
  }
  return finish();
}

}  // namespace fp8check
