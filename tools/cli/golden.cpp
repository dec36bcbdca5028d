#include "golden.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/limits.h"
#include "core/operation.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "progress.h"
#include "recorder.h"
#include "run/golden.h"
#include "subjects.h"

namespace fp8check::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVersionsNote = "note_versions";

std::string setting_of(const Report& report) {
  Names parts;
  if (!report.device.empty()) parts.push_back(report.device);
  for (const auto& [name, number] : versions_of(report))
    parts.push_back(fmt::format("{} {}", name, number));
  return fmt::to_string(fmt::join(parts, ", "));
}

void sign(Case& recorded, const Report& report, const Verdict& verdict) {
  recorded.notes["source"] =
      report.subject + (verdict.ran_on == RanOn::emulated ? ", emulated" : "");
  recorded.notes.erase("device");
  if (!report.device.empty()) recorded.notes["device"] = report.device;
  recorded.notes[kVersionsNote] = setting_of(report);
}

std::string rerunning(Options options, const fs::path& file) {
  options.command = Command::run;
  return options.repeating(file);
}

// Fails a right result whose bits have moved.
void compare(const Case& stored, const Case& again, const Report& report, Verdict& verdict) {
  if (!is_deterministic(again)) return;
  const std::string moved = differences(stored, again);
  if (moved.empty()) return;
  add_failure(verdict, moved);
  verdict.notes.emplace_back(
      "the new output is right too; `golden regen` with this subject accepts it");
  const auto then = stored.notes.find(kVersionsNote);
  if (then != stored.notes.end()) verdict.notes.push_back("recorded with " + then->second);
  verdict.notes.push_back("now run with " + setting_of(report));
}

Report check_recorded(const Options& options, PythonSide& python) {
  const GoldenSet set(options.golden);
  Names files = set.files();
  std::erase_if(files, [](const std::string& file) { return !file.starts_with(kRecorded); });
  if (files.empty()) {
    throw Unavailable(
        options.golden +
        " has no recorded outputs: make them with `golden regen --kernel K` and this subject");
  }
  Recorder recorder(options, files.size());
  SavedSubjects subjects(options, python);
  for (const std::string& file : files) {
    const fs::path path = fs::path(options.golden) / file;
    Verdict verdict = set.check(file);
    std::string repeat;
    if (verdict.status == Status::pass) {
      const Case stored = load_case(path);
      Case again = stored;
      auto& [subject, supports] = subjects.of(again);
      verdict = recorder.run(subject, again, supports, "");
      if (verdict.status == Status::fail) repeat = rerunning(options, path);
      if (verdict.status == Status::pass) compare(stored, again, recorder.report(), verdict);
      if (verdict.status == Status::skipped) add_failure(verdict, "the kernel once took this case");
    }
    recorder.add(verdict, repeat);
    recorder.end_suite();
  }
  return recorder.finish();
}

// Runs a plan, and keeps each case in which another compiler might rightly give other bits.
Report record_plan(const Options& typed, PythonSide& python, std::optional<GoldenUpdate>& update) {
  Options options = typed;
  options.command = Command::check;
  find_operation(options.request.kernel);
  Subject subject = open_subject(options, python, options.request);
  const std::vector<PlannedCase> cases = chosen_cases(options);
  update.emplace(options.golden);
  Recorder recorder(options, cases.size());
  return recorder.judge_all(cases, options.request, [&](Case& made) {
    Verdict verdict =
        recorder.run(subject, made, options.request.supports, options.repeating(made.name));
    const bool discriminating = verdict.method != Method::exact || !options.only.empty() ||
                                made.probe == "realistic" || made.probe == "checkpoint";
    if (verdict.status == Status::pass && discriminating) {
      sign(made, recorder.report(), verdict);
      update->put(recorded_name(made, typed.request), made);
    }
    return verdict;
  });
}

Report record_again(const Options& options, PythonSide& python,
                    std::optional<GoldenUpdate>& update) {
  const Names files = files_in(options.golden, kRecorded);
  if (files.empty()) throw Error("name a kernel to record, as in --kernel blockscale");
  Recorder recorder(options, files.size());
  SavedSubjects subjects(options, python);
  for (const std::string& file : files) {
    const fs::path path = fs::path(options.golden) / file;
    Case again = load_case(path);
    check_limits(again);
    auto& [subject, supports] = subjects.of(again);
    if (!update) update.emplace(options.golden);
    Verdict verdict = recorder.run(subject, again, supports, "");
    if (verdict.status == Status::skipped) add_failure(verdict, "the kernel once took this case");
    if (verdict.status == Status::pass) {
      sign(again, recorder.report(), verdict);
      update->put(file, again);
    }
    recorder.add(verdict, rerunning(options, path));
    recorder.end_suite();
  }
  return recorder.finish();
}

}  // namespace

Report golden_check(const Options& options, PythonSide& python) {
  if (names_subject(options)) return check_recorded(options, python);
  const GoldenSet set(options.golden);
  const Names files = set.files();
  Recorder recorder(options, files.size());
  recorder.report().subject = "golden";
  for (size_t i = 0; i < files.size(); ++i) {
    const Progress progress(i, files.size(), files[i]);
    recorder.add(set.check(files[i]), "");
    recorder.end_suite();
  }
  set.note_unused_recordings(recorder.report());
  return recorder.finish();
}

int golden_regen(const Options& options, PythonSide& python) {
  const Request& request = options.request;
  const bool plans = !request.shapes.empty() || !request.keys.empty() || !options.only.empty() ||
                     !request.checkpoint.empty() || request.seed != Request().seed;
  if (plans && (!names_subject(options) || request.kernel.empty())) {
    throw Error(
        "shapes, keys, seeds and cases are for recording a kernel: name it with --kernel, and with "
        "--backend, --plugin or --impl");
  }
  if (!names_subject(options)) {
    fmt::print("{}", recompute_golden(options.golden, request.kernel, request.arch));
    return 0;
  }
  std::optional<GoldenUpdate> update;
  const Report report = [&] {
    const QuietOutput quiet;
    return (request.kernel.empty() ? record_again : record_plan)(options, python, update);
  }();
  if (!update || report.status() != Status::pass) {
    fmt::print("{}Nothing was written: only a kernel that passes is recorded.\n", report.to_text());
    return report.status() == Status::fail ? 1 : 3;
  }
  fmt::print("{}{}", report.to_text(), update->commit());
  return 0;
}

}  // namespace fp8check::cli
