#include "recorder.h"

#include <utility>

#include "core/supports.h"
#include "journal.h"
#include "progress.h"
#include "run/shrink.h"

namespace fp8check::cli {

Verdict Recorder::run(Subject& subject, Case& inputs, const Supports& supports,
                      const std::string& repeat, bool shrinks) {
  const Report own = subject.new_report();
  report().subject = own.subject;
  if (!own.device.empty()) report().device = own.device;
  Journal::note(report(), total_, inputs.name);
  const Progress progress(report().cases.size(), total_, inputs.name);
  Verdict verdict = subject.run(inputs, supports);
  verdict.repeat = repeat;
  Report loaded = subject.new_report();  // a first call may load more libraries
  report().versions.merge(loaded.versions);
  report().sources.merge(loaded.sources);
  report().scope.supports.merge(limits_of(supports));
  if (shrinks && !options_.failures.empty() && is_worth_shrinking(verdict, report().cases)) {
    shrink_and_save(subject, inputs, supports, options_.failures, verdict);
  }
  return verdict;
}

Verdict Recorder::verify(const Case& judged) {
  Journal::note(report(), total_, judged.name);
  const Progress progress(report().cases.size(), total_, judged.name);
  return fp8check::verify(judged);
}

void Recorder::add(Verdict verdict) {
  Ledger::add(std::move(verdict));
  Journal::note(report(), total_);
}

void Recorder::add(Verdict verdict, const std::string& repeat) {
  verdict.repeat = repeat;
  add(std::move(verdict));
}

}  // namespace fp8check::cli
