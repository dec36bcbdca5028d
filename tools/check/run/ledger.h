// How verdicts become a report, for every front end.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

class Ledger {
 public:
  // Any cases that the report has already begin the first suite.
  explicit Ledger(Report start = {}) : report_(std::move(start)) {}
  virtual ~Ledger() = default;

  virtual void add(Verdict verdict);

  // The verdicts since the last call all come from one kernel under one contract, and some faults
  // show only in all of them together.
  void end_suite();

  Report& report() { return report_; }

  // Takes the report's seed, level and limits from the request, and its checkpoint's warnings.
  void describe(const Request& request);

  // Sets the report's scope. A whole report gets a case that was not run for each gap in it.
  Report finish();

  // Makes and judges each case, as one suite, and finishes.
  Report judge_all(const std::vector<PlannedCase>& cases, const Request& request,
                   const std::function<Verdict(Case&)>& judge);

 private:
  Report report_;
  size_t suite_start_ = 0;
};

}  // namespace fp8check
