#include "subjects.h"

#include "core/operation.h"
#include "core/supports.h"
#include "run/worker.h"

namespace fp8check::cli {

Subject open_subject(const Options& options, PythonSide& python, Request& request) {
  Names worker = python.program();
  worker.emplace_back(kWorkerFlag);
  const Isolation isolation(worker, options.timeout);
  const auto open = [&] {
    if (!options.plugin.empty()) return Subject::plugin(options.plugin, request.arch);
    if (options.impl.empty()) return Subject::backend(options.backend, request.arch);
    OpenedImpl opened = python.open(options, find_operation(request.kernel).name(), request.arch);
    request.keys.merge(opened.keys);
    request.supports = parse_supports(opened.supports);
    return opened.subject;
  };
  Subject subject = open();
  request.arch = subject.arch();
  return subject;
}

std::vector<PlannedCase> chosen_cases(const Options& options) {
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

bool names_subject(const Options& options) {
  return !options.plugin.empty() || !options.impl.empty() || options.backend != "auto";
}

std::pair<Subject, Supports>& SavedSubjects::of(const Case& saved) {
  const Names key{options_.impl.empty() ? "" : saved.kernel, saved.arch};
  if (!opened_.contains(key)) {
    Request request = options_.request;
    request.kernel = saved.kernel;
    request.arch = saved.arch;
    const Subject subject = open_subject(options_, python_, request);
    opened_.try_emplace(key, subject, request.supports);
  }
  return opened_.at(key);
}

}  // namespace fp8check::cli
