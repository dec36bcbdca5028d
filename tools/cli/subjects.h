// The kernel and the cases that a command line names.
#pragma once

#include "numerics/names.h"
#include "python_side.h"

namespace fp8check::cli {

// With this and a library as its only arguments, the command is that library's worker.
constexpr std::string_view kWorkerFlag = "--serve-plugin";

// Adds what the subject decides to `request`: the arch, and an adapter's keys and limits. A native
// kernel runs in a worker process.
Subject open_subject(const Options& options, PythonSide& python, Request& request);

// The plan's cases, or those that --case names.
std::vector<PlannedCase> chosen_cases(const Options& options);

// False for the default, the built-in kernel on whatever is there.
bool names_subject(const Options& options);

// The subject for each kernel and arch that saved cases name, opened when it is first needed.
class SavedSubjects {
 public:
  SavedSubjects(const Options& options, PythonSide& python) : options_(options), python_(python) {}

  std::pair<Subject, Supports>& of(const Case& saved);

 private:
  const Options& options_;
  PythonSide& python_;
  std::map<Names, std::pair<Subject, Supports>> opened_;
};

}  // namespace fp8check::cli
