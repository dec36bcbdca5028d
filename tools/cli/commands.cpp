#include "commands.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "identify/probe.h"
#include "identify/profile_json.h"
#include "io/file.h"
#include "io/text.h"
#include "report/catalog.h"
#include "report/coverage.h"
#include "report_writer.h"
#include "run/case_files.h"
#include "run/check_run.h"
#include "run/kernel_host.h"
#include "run/progress.h"
#include "run/subjects.h"
#include "sweep/plan.h"

namespace fp8check::cli {
namespace {

constexpr int kBadInput = 2;
constexpr int kNotRun = 3;

// With this and a library as its only arguments, the command is that library's worker.
constexpr std::string_view kWorkerFlag = "--serve-plugin";

void print_now(const std::string& text) {
  fmt::print("{}", text);
  std::fflush(stdout);
}

// While it lasts, whatever a kernel prints goes to standard error, and so stays out of a report.
class CommandEnvironment : public Environment {
 public:
  explicit CommandEnvironment(PythonSide& python, InterruptHandler* interrupts = nullptr)
      : Environment{python.program(), std::bind_front(&PythonSide::open, &python), {}} {
    worker.emplace_back(kWorkerFlag);
    observer = [this, interrupts](const Report& so_far, size_t total, const std::string& name) {
      if (interrupts != nullptr) interrupts->note(so_far, total, name);
      progress_.observe(so_far, total, name);
    };
    dup2(STDERR_FILENO, STDOUT_FILENO);
  }

  ~CommandEnvironment() {
    std::fflush(stdout);
    dup2(output_, STDOUT_FILENO);
    close(output_);
  }

 private:
  int output_ = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  Progress progress_;
};

void apply_profile(Options& options) {
  if (options.profile.empty()) return;
  Request& request = options.request;
  request.profile = load_profile(options.profile);
  if (!request.arch.empty()) arch_with(request.profile.get(), request.arch);
  if (request.profile->ran_on == RanOn::emulated) {
    fmt::print(stderr, "fp8check: the profile is emulated, and changes no verdict\n");
  }
}

Report sweep_on_ray(Options options, PythonSide& python) {
  options.request.arch = canonical_arch(options.request.arch);
  tables_of(options, options.sweep);  // a bad table is reported before the cluster is asked
  return merge_shards(python.run_on_ray(options), options.request.seed);
}

Report judge(const Options& options, PythonSide& python, const Environment& environment) {
  switch (options.command) {
    case Command::check:
      return check_planned(options, environment, run_library_tables);
    case Command::merge:
      return merge_reports(options.paths);
    case Command::golden_check:
      return check_golden(options, options.golden, environment);
    case Command::sweep:
      return options.ray.empty() ? run_sweep(options, options.sweep, environment)
                                 : sweep_on_ray(options, python);
    default:
      return check_files(options, options.paths, options.command == Command::run, environment);
  }
}

// What a report says before its subject is open.
Report heading(const Options& options) {
  const SubjectOptions& subject = options.subject;
  Report report;
  report.shard = options.sweep.shard;
  report.merged = options.command == Command::merge;
  if (options.command == Command::golden_check && !subject.is_named()) {
    report.subject = "golden";
  } else if (options.command != Command::verify && options.command != Command::merge) {
    report.subject = !subject.plugin.empty()         ? subject.plugin
                     : !subject.impl.empty()         ? subject.impl
                     : subject.backend == "cublaslt" ? subject.backend
                                                     : "built-in";
  }
  return report;
}

Report judge_or_write_partial(Options& options, PythonSide& python, const ReportWriter& writer) {
  InterruptHandler interrupts(writer, heading(options));
  try {
    apply_profile(options);
    return judge(options, python, CommandEnvironment(python, &interrupts));
  } catch (const std::exception& error) {
    const Report partial = interrupts.abandon(error.what());
    if (dynamic_cast<const Unavailable*>(&error) != nullptr ||
        dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
      writer.write(partial, partial.cases.size() > 1);
    } else {
      writer.write_partial(partial);
    }
    throw;
  }
}

int judge_and_report(Options& options, PythonSide& python) {
  const ReportWriter writer(options, heading(options));
  options.known = writer.known();
  const Report report = judge_or_write_partial(options, python, writer);
  const int status = writer.write(report);
  if (options.command == Command::check && report.subject == "built-in" && !report.cases.empty()) {
    fmt::print(stderr, "{}", python.advice(report.cases[0].kernel, report.cases[0].arch));
  }
  return status;
}

int probe(const Options& options, PythonSide& python) {
  const ArchResults results =
      gather_results(options, options.paths, options.out, CommandEnvironment(python));
  return write_profile(results, options.paths.empty(), options.out, print_now) ? 0 : 1;
}

int golden_regen(const Options& options, PythonSide& python) {
  const Request& request = options.request;
  const bool plans = !request.shapes.empty() || !request.keys.empty() || !options.only.empty() ||
                     !request.checkpoint.empty() || request.seed != Request().seed;
  if (plans && (!options.subject.is_named() || request.kernel.empty())) {
    throw Error(
        "shapes, keys, seeds and cases are for recording a kernel: name it with --kernel, and with "
        "--backend, --plugin or --impl");
  }
  if (!options.subject.is_named()) {
    fmt::print("{}", recompute_golden(options.golden, request));
    return 0;
  }
  const auto [report, changes] = record_golden(options, options.golden, CommandEnvironment(python));
  fmt::print("{}{}", report.to_text(options.verbose),
             changes.value_or("Nothing was written: only a kernel that passes is recorded.\n"));
  return changes ? 0 : report.status() == Status::fail ? 1 : kNotRun;
}

void generate_files(const Options& options) {
  Progress progress;
  const std::string said =
      generate(options, options.out, [&](size_t done, size_t total, const std::string& name) {
        progress.show(done, total, name);
      });
  progress.clear();
  fmt::print("{}", said);
}

Report list_check(Options options, PythonSide& python) {
  Request& request = options.request;
  if (request.arch.empty()) {  // the GPU that the subject finds decides
    const CommandEnvironment environment(python);
    Subjects(options.subject, environment).completing(request);
  } else if (!options.subject.impl.empty()) {
    python.complete(options.subject, request);
  }
  return list_planned(options);
}

std::string listed_line(const Verdict& verdict) {
  if (!verdict.row) {
    std::vector<DimensionRange> lengths;
    add_shape(lengths, verdict);
    return fmt::format("{}: {}", verdict.name, ranges_in_words(lengths));
  }
  const TableRow& row = *verdict.row;
  std::string line = fmt::format("{}:{}: {} {}", row.file, row.line, verdict.kernel, verdict.name);
  if (!row.kernel_name.empty()) line += ' ' + row.kernel_name;
  if (verdict.status == Status::skipped) line += " (skipped: " + verdict.notes[0] + ')';
  return line;
}

void print_list(const Options& options, PythonSide& python) {
  if (options.json != "-") check_report_path(options.json, options);
  const bool is_sweep = options.command == Command::sweep;
  const Report listed = is_sweep ? list_sweep(options, options.sweep) : list_check(options, python);
  if (options.json == "-") return fmt::print("{}", listed.to_json());
  for (const Verdict& verdict : listed.cases) fmt::print("{}\n", printable(listed_line(verdict)));
  for (const std::string& warning : listed.warnings)
    fmt::print("warning: {}\n", printable(warning));
  const auto skipped = std::ranges::count(listed.cases, Status::skipped, &Verdict::status);
  fmt::print("{} cases{}; nothing was run\n", listed.cases.size(),
             is_sweep ? fmt::format(", of which {} would be skipped", skipped) : "");
  if (!options.json.empty()) write_file(options.json, {listed.to_json()});
}

std::string describe(const Options& options, PythonSide& python) {
  const Request& request = options.request;
  if (request.kernel == "archs") return describe_archs(request.profile.get());
  if (request.kernel == "adapters") return python.adapters("");
  if (request.kernel.empty()) {
    if (!options.verbose && !request.profile) return overview_of_kernels();
    return catalog(request.profile.get()) + '\n' + python.adapters("");
  }
  if (const std::string hint = hint_for(request.kernel, {"archs", "adapters"}); !hint.empty()) {
    throw Error(fmt::format("unknown kernel '{}'{}", request.kernel, hint));
  }
  const std::string kernel = describe_kernel(request);
  return fmt::format("{}\n{}\n{}", kernel, python.adapters(request.kernel),
                     function_to_copy(request));
}

int perform(Options& options, PythonSide& python) {
  set_threads(options.threads);
  const Command command = options.command;
  if (command == Command::verify || command == Command::run || command == Command::golden_check ||
      command == Command::merge ||
      ((command == Command::check || command == Command::sweep) && !options.list)) {
    return judge_and_report(options, python);
  }
  apply_profile(options);
  switch (options.command) {
    case Command::probe:
      return probe(options, python);
    case Command::selftest:
      return selftest(options);
    case Command::gen:
      generate_files(options);
      return 0;
    case Command::reference:
      fmt::print("{}", fill_in(options.request, options.paths[0], options.out));
      return 0;
    case Command::list:
      fmt::print("{}", describe(options, python));
      return 0;
    case Command::golden_regen:
      return golden_regen(options, python);
    default:
      print_list(options, python);
      return 0;
  }
}

// A command line that is refused must not leave its last reports for `merge` or a CI job to pass.
// What follows --json in a mistaken `merge` is likely to be one of its inputs.
std::optional<Options> parse_or_withdraw(const Names& arguments) {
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

int run_command(const Names& arguments, PythonSide& python) {
  try {
    if (arguments.size() == 3 && arguments[1] == kWorkerFlag) {
      serve_library(arguments[2]);
      return 0;
    }
    std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on files' size is an error like a full disk
    std::optional<Options> options = parse_or_withdraw(arguments);
    const int status = options ? perform(*options, python) : 0;
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      return complain(kBadInput, "cannot write to standard output");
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
