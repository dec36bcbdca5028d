// Running a command's cases one by one, and keeping their verdicts.
#pragma once

#include "fp8check/check.h"
#include "options.h"
#include "run/ledger.h"

namespace fp8check::cli {

class Recorder final : public Ledger {
 public:
  // `total` verdicts are to be added.
  Recorder(const Options& options, size_t total) : options_(options), total_(total) {
    report().scope.chosen_cases = !options.only.empty();
  }

  // Subject::run() and verify(), with progress shown. Neither adds its verdict, which may be only
  // a part of one. `repeat` is the command that runs the case again.
  Verdict run(Subject& subject, Case& inputs, const Supports& supports, const std::string& repeat,
              bool shrinks = true);
  Verdict verify(const Case& judged);

  void add(Verdict verdict) override;
  void add(Verdict verdict, const std::string& repeat);

 private:
  const Options& options_;
  size_t total_;
};

}  // namespace fp8check::cli
