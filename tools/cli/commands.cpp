#include "commands.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "case_files.h"
#include "core/contract.h"
#include "delivery.h"
#include "fp8check/check.h"
#include "golden.h"
#include "io/file.h"
#include "io/text.h"
#include "journal.h"
#include "options.h"
#include "probe.h"
#include "progress.h"
#include "recorder.h"
#include "run/worker.h"
#include "selftest.h"
#include "subjects.h"
#include "sweep.h"

namespace fp8check::cli {
namespace {

constexpr int kBadInput = 2;
constexpr int kNotRun = 3;

Report check_planned(Options options, PythonSide& python) {
  find_operation(options.request.kernel);
  // Bad usage is reported before a missing GPU is, unless the subject has a say in the plan.
  const bool plans_first = !options.request.arch.empty() && options.impl.empty();
  std::vector<PlannedCase> cases;
  if (plans_first) cases = chosen_cases(options);
  Subject subject = open_subject(options, python, options.request);
  if (!plans_first) cases = chosen_cases(options);
  Recorder recorder(options, cases.size());
  return recorder.judge_all(cases, options.request, [&](Case& made) {
    return recorder.run(subject, made, options.request.supports, options.repeating(made.name));
  });
}

Report judge(const Options& options, PythonSide& python) {
  if (options.command == Command::merge) return merge(options);
  const QuietOutput quiet;
  if (options.command == Command::sweep) return sweep(options, python);
  if (options.command == Command::golden_check) return golden_check(options, python);
  return options.command == Command::check ? check_planned(options, python)
                                           : check_files(options, python);
}

// What a report says before its subject is open.
Report heading(const Options& options) {
  Report report;
  report.shard = options.shard;
  report.merged = options.command == Command::merge;
  if (options.command == Command::golden_check && !names_subject(options)) {
    report.subject = "golden";
  } else if (options.command != Command::verify && options.command != Command::merge) {
    report.subject = !options.plugin.empty()         ? options.plugin
                     : !options.impl.empty()         ? options.impl
                     : options.backend == "cublaslt" ? options.backend
                                                     : "built-in";
  }
  return report;
}

Report judge_with_journal(const Options& options, PythonSide& python, const Delivery& delivery) {
  Journal journal(delivery, heading(options));
  try {
    apply_profile(options);
    return judge(options, python);
  } catch (const std::exception& error) {
    const Report partial = journal.abandon(error.what());
    if (dynamic_cast<const Unavailable*>(&error) != nullptr ||
        dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
      delivery.deliver(partial, partial.cases.size() > 1);
    } else {
      delivery.draft(partial);
    }
    throw;
  }
}

int judge_and_deliver(const Options& options, PythonSide& python) {
  const Delivery delivery(options, heading(options));
  Report report = judge_with_journal(options, python, delivery);
  report.versions.merge(python.versions());
  report.sources.merge(python.sources());
  const int status = delivery.deliver(report);
  if (options.command == Command::check && report.subject == "built-in" && !report.cases.empty()) {
    fmt::print(stderr, "{}", python.advice(report.cases[0].kernel, report.cases[0].arch));
  }
  return status;
}

int perform(const Options& options, PythonSide& python) {
  set_threads(options.threads);
  if (options.makes_report()) return judge_and_deliver(options, python);
  apply_profile(options);
  switch (options.command) {
    case Command::probe:
      return probe(options, python);
    case Command::selftest:
      return selftest(options);
    case Command::gen:
      generate(options);
      return 0;
    case Command::reference:
      fill_in(options);
      return 0;
    case Command::list:
      fmt::print("{}\n{}", catalog(), python.adapters());
      return 0;
    case Command::golden_regen:
      return golden_regen(options, python);
    default:
      list_sweep(options);
      return 0;
  }
}

// A command line that is refused must not leave its last reports for `merge` or a CI job to pass.
// What follows --json in a mistaken `merge` is likely to be one of its inputs.
std::optional<Options> parse_or_withdraw(const std::vector<std::string>& arguments) {
  try {
    return parse_options(arguments);
  } catch (const Error& error) {
    if (std::ranges::count(arguments, "merge") > 0) throw;
    for (size_t i = 1; i < arguments.size(); ++i) {
      for (const std::string option : {"--json", "--junit", "--html"}) {
        if (arguments[i - 1] == option) withdraw_report(arguments[i], error.what());
        if (arguments[i].starts_with(option + '=')) {
          withdraw_report(arguments[i].substr(option.size() + 1), error.what());
        }
      }
    }
    throw;
  }
}

// It must not throw, though the log may be on the disk that is full.
int complain(int status, std::string_view message) {
  write_all(STDERR_FILENO, fmt::format("fp8check: {}{}\n", status == kNotRun ? "not run: " : "",
                                       printable(message)));
  return status;
}

}  // namespace

int run_command(const std::vector<std::string>& arguments, PythonSide& python) {
  try {
    if (arguments.size() == 3 && arguments[1] == kWorkerFlag) serve_plugin(arguments[2]);
    std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on files' size is an error like a full disk
    const std::optional<Options> options = parse_or_withdraw(arguments);
    const int status = options ? perform(*options, python) : 0;
    if (std::fflush(stdout) != 0) return complain(kBadInput, "cannot write to standard output");
    return status;
  } catch (const Unavailable& error) {
    return complain(kNotRun, error.what());
  } catch (const std::bad_alloc&) {
    return complain(kNotRun, "out of memory");
  } catch (const std::exception& error) {
    return complain(kBadInput, error.what());
  }
}

}  // namespace fp8check::cli
