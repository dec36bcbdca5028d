// Checking and regenerating a golden set. Its files are named by their path within it.
#include <dirent.h>
#include <fmt/ranges.h>
#include <sys/file.h>

#include <algorithm>

#include "core/contract.h"
#include "core/limits.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/manifest.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "report/coverage.h"
#include "run/case_files.h"
#include "run/check_run.h"
#include "run/subjects.h"
#include "run/verify.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kComputed = "computed";
constexpr const char* kCaptures = "captures";
constexpr const char* kFindings = "findings";
constexpr const char* kRecorded = "recorded";  // the folder of what a subject computed
constexpr const char* kVersionsNote = "note_versions";
constexpr const char* kOnceTaken = "the kernel once took this case";

// What computed a case, but for the details after a colon.
std::string origin_of(const Case& stored) {
  const std::string source = stored.notes.contains("source") ? stored.notes.at("source") : "";
  const std::string origin = is_from_reference(stored) ? "fp8check's reference"
                             : source.empty()          ? "an unnamed kernel"
                                                       : source;
  return origin + (stored.notes.contains("device") ? " on a GPU" : "");
}

// Changes to a set. All are written in full, beside it, before the first takes its place.
class GoldenUpdate {
 public:
  explicit GoldenUpdate(const fs::path& directory)
      : directory_(directory), staging_(directory / ".staging") {
    fs::create_directories(directory);
    lock_.reset(opendir(directory.c_str()));
    if (lock_ && flock(dirfd(lock_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw Error("another `golden regen` is at work in " + directory.string());
    }
    if (has_manifest(directory)) manifest_ = read_manifest(directory);
    fs::remove_all(staging_);  // of a run that was killed
  }

  ~GoldenUpdate() {
    std::error_code ignored;
    fs::remove_all(staging_, ignored);
  }

  [[nodiscard]] bool lists(const std::string& file) const { return manifest_.contains(file); }

  // Lists a file that is there already.
  void adopt(const std::string& file) {
    const std::string sum = checksum_of(directory_ / file);
    if (!lists(file) || manifest_.at(file) != sum) {
      changes_ += printable((lists(file) ? "listed anew " : "added ") + file) + '\n';
    }
    manifest_[file] = sum;
  }

  // Throws Error rather than replace what a GPU, or another subject, computed.
  void put(const std::string& file, const Case& made) {
    const fs::path target = directory_ / file;
    const std::optional<Case> old = read_as([&] {
      Case stored = load_case(target);
      stored.profile = made.profile;
      return stored;
    });
    if (old && origin_of(*old) != origin_of(made)) {
      throw Error(fmt::format(
          "{} holds the outputs of {}, which those of {} never replace: move it, or use "
          "another --dir",
          target.string(), origin_of(*old), origin_of(made)));
    }
    const std::string moved = old ? differences(*old, made) : "";
    // The notes of a recording say under which versions its bits first appeared.
    if (old && moved.empty() && old->keys == made.keys && file.starts_with(kRecorded))
      return adopt(file);
    fs::create_directories((staging_ / file).parent_path());
    save_case(made, staging_ / file);
    const std::string sum = checksum_of(staging_ / file);
    if (old && checksum_of(target) == sum) return adopt(file);
    const std::string how = !old ? "it was damaged" : moved.empty() ? "only its metadata" : moved;
    changes_ +=
        printable(fs::exists(target) ? fmt::format("changed {}: {}", file, how) : "added " + file) +
        '\n';
    manifest_[file] = sum;
    if (std::ranges::count(staged_, file) == 0) staged_.push_back(file);
  }

  // Says what changed.
  std::string commit() {
    if (changes_.empty()) return "nothing changed\n";
    fs::create_directories(staging_);
    write_manifest(manifest_, staging_);
    staged_.emplace_back(kManifestName);
    for (const std::string& file : staged_)
      fs::create_directories((directory_ / file).parent_path());
    for (const std::string& file : staged_) fs::rename(staging_ / file, directory_ / file);
    return changes_;
  }

 private:
  fs::path directory_;
  fs::path staging_;
  std::unique_ptr<DIR, int (*)(DIR*)> lock_{nullptr, closedir};
  Manifest manifest_;
  Names staged_;
  std::string changes_;
};

Case load_stored(const fs::path& file, const Request& request) {
  Case stored = load_case(file);
  stored.profile = request.profile;
  check_limits(stored);
  return stored;
}

// A finding holds while its wrong outputs fail.
Verdict still_caught(const Verdict& found) {
  Verdict verdict;
  verdict.name = found.name;
  verdict.kernel = found.kernel;
  verdict.arch = found.arch;
  verdict.method = found.method;
  verdict.status = Status::pass;
  if (found.status != Status::fail) add_failure(verdict, "its wrong outputs no longer fail");
  return verdict;
}

Verdict judge_file(const fs::path& directory, const std::string& file, const Request& request) {
  const Case stored = load_stored(directory / file, request);
  Verdict verdict = verify(stored);
  if (file.starts_with(kFindings)) return still_caught(verdict);
  if (verdict.status == Status::skipped) add_failure(verdict, "all-zero output would pass");
  if (!file.starts_with(kComputed) || verdict.status != Status::pass) return verdict;
  const Case computed = reference(stored);
  if (const std::string moved = differences(stored, computed); !moved.empty()) {
    add_failure(verdict, "the reference now gives other bits: " + moved);
  }
  if (!find_operation(computed.kernel).agrees_with_oracle(computed)) {
    add_failure(verdict, "the reference disagrees with exact arithmetic");
  }
  return verdict;
}

Case computed_case(const Operation& operation, const Arch& arch, const Request& given) {
  Request request;
  request.profile = given.profile;
  request.kernel = operation.name();
  request.arch = arch.name;
  request.shapes = {fmt::to_string(fmt::join(operation.golden_shape(), "x"))};
  const std::vector<PlannedCase> cases = plan(request);
  const auto realistic = std::ranges::find(cases, "realistic", &PlannedCase::probe);
  Case computed = reference(realistic->make());
  if (!operation.agrees_with_oracle(computed)) {
    throw Error(fmt::format("the {} reference for {} disagrees with exact arithmetic",
                            operation.name(), arch.name));
  }
  return computed;
}

Names files_in(const fs::path& directory, const char* folder) {
  Names files;
  if (!fs::is_directory(directory / folder)) return files;
  for (const fs::path& file : safetensors_in(directory / folder)) {
    files.push_back(folder / file.filename());
  }
  return files;
}

// Those in the manifest, and those that should be.
Names files_of_set(const fs::path& directory, Manifest all) {
  for (const char* folder : {kComputed, kCaptures, kFindings, kRecorded}) {
    for (const std::string& file : files_in(directory, folder)) all.try_emplace(file);
  }
  Names names;
  for (const auto& entry : all) names.push_back(entry.first);
  return names;
}

Verdict check_file(const fs::path& directory, const Manifest& manifest, const std::string& file,
                   const Request& request) {
  Verdict verdict;
  verdict.name = fs::path(file).stem();
  if (!manifest.contains(file)) {
    add_failure(verdict, "it is not in the manifest: `fp8check golden regen` adds it");
  } else if (!fs::exists(directory / file)) {
    add_failure(verdict, "it is in the manifest, but missing");
  } else if (checksum_of(directory / file) != manifest.at(file)) {
    add_failure(verdict, "its bytes have changed since the manifest was written");
  } else {
    verdict = judge_file(directory, file, request);
  }
  return verdict;
}

// A check with no kernel says nothing about the kernel that was recorded.
void note_unused_recordings(const fs::path& directory, size_t files, Report& report) {
  const size_t recordings = files_in(directory, kRecorded).size();
  if (recordings == 0) return;
  const std::string why =
      "no kernel was run: name one with --plugin, --impl or --backend, to compare it with the "
      "recorded outputs";
  if (recordings < files) return report.warnings.push_back(why);
  report.cases.push_back(not_run(kRecorded, why));
}

// Where a subject's outputs for a planned case go. `typed` is the request as the user gave it.
std::string recorded_name(const Case& made, const Request& typed) {
  std::string name = fmt::format("{}/{}-{}", kRecorded, made.name, made.arch);
  if (!typed.keys.empty() || typed.seed != Request().seed) {
    const uint64_t digest = checksum(fmt::format("{} {}", typed.keys, typed.seed));
    name += fmt::format("-{:06x}", digest >> 40);
  }
  return name + ".safetensors";
}

std::string setting_of(const Report& report) {
  return (report.device.empty() ? "" : report.device + ", ") + versions_line(report);
}

void sign(Case& recorded, const Report& report, const Verdict& verdict) {
  recorded.notes["source"] =
      report.subject + (verdict.ran_on == RanOn::emulated ? ", emulated" : "");
  recorded.notes.erase("device");
  if (!report.device.empty()) recorded.notes["device"] = report.device;
  recorded.notes[kVersionsNote] = setting_of(report);
}

// Fails a right result whose bits have moved.
void compare_bits(const Case& stored, const Case& again, const Report& report, Verdict& verdict) {
  if (!is_deterministic(again)) return;
  const std::string moved = differences(stored, again);
  if (moved.empty()) return;
  add_failure(verdict, moved);
  verdict.notes.emplace_back(
      "the new output is right too; `golden regen` with the same kernel accepts it");
  const auto then = stored.notes.find(kVersionsNote);
  if (then != stored.notes.end()) verdict.notes.push_back("recorded with " + then->second);
  verdict.notes.push_back("now run with " + setting_of(report));
}

Report check_recorded(const RunOptions& options, const fs::path& directory,
                      const Environment& environment) {
  const Manifest manifest = read_manifest(directory);
  Names files = files_of_set(directory, manifest);
  std::erase_if(files, [](const std::string& file) { return !file.starts_with(kRecorded); });
  if (files.empty()) {
    throw Unavailable(directory.string() +
                      " has no recorded outputs: make them with `golden regen --kernel K` and the "
                      "same --plugin, --impl or --backend");
  }
  CheckRun run(options, environment.observer);
  Subjects subjects(options.subject, environment);
  return run.judge_each(files.size(), Suites::one_for_each_case, [&](size_t i) {
    Verdict verdict = check_file(directory, manifest, files[i], options.request);
    if (verdict.status != Status::pass) return verdict;
    const Case stored = load_stored(directory / files[i], options.request);
    Case again = stored;
    OpenSubject& opened = subjects.of(again.kernel, again.arch);
    verdict = run.run(opened.subject, again, opened.supports,
                      options.repeating_file("run", directory / files[i]));
    if (verdict.status != Status::fail) verdict.repeat.clear();  // `run` would not fail it
    if (verdict.status == Status::pass) compare_bits(stored, again, run.report(), verdict);
    if (verdict.status == Status::skipped) add_failure(verdict, kOnceTaken);
    return verdict;
  });
}

// Runs a plan, and keeps each case in which another compiler might rightly give other bits.
Report record_plan(const RunOptions& typed, const fs::path& directory,
                   const Environment& environment, std::optional<GoldenUpdate>& update) {
  RunOptions options = typed;
  find_operation(options.request.kernel);
  Subjects subjects(options.subject, environment);
  Subject& subject = subjects.completing(options.request);
  const std::vector<PlannedCase> cases = chosen_cases(options);
  update.emplace(directory);
  CheckRun run(options, environment.observer);
  return run.run_plan(subject, cases, [&](Case& made, const Verdict& verdict) {
    const bool discriminating = verdict.method != Method::exact || !options.only.empty() ||
                                made.probe == "realistic" || made.probe == "checkpoint";
    if (verdict.status != Status::pass || !discriminating) return;
    sign(made, run.report(), verdict);
    update->put(recorded_name(made, typed.request), made);
  });
}

Report record_again(const RunOptions& options, const fs::path& directory,
                    const Environment& environment, std::optional<GoldenUpdate>& update) {
  const Names files = files_in(directory, kRecorded);
  if (files.empty()) throw Error("name a kernel to record, as in --kernel blockscale");
  CheckRun run(options, environment.observer);
  Subjects subjects(options.subject, environment);
  return run.judge_each(files.size(), Suites::one_for_each_case, [&](size_t i) {
    Case again = load_stored(directory / files[i], options.request);
    OpenSubject& opened = subjects.of(again.kernel, again.arch);
    if (!update) update.emplace(directory);
    Verdict verdict = run.run(opened.subject, again, opened.supports,
                              options.repeating_file("run", directory / files[i]));
    if (verdict.status == Status::skipped) add_failure(verdict, kOnceTaken);
    if (verdict.status == Status::pass) {
      sign(again, run.report(), verdict);
      update->put(files[i], again);
    }
    return verdict;
  });
}

}  // namespace

Report check_golden(const RunOptions& options, const fs::path& directory,
                    const Environment& environment) {
  if (options.subject.is_named()) return check_recorded(options, directory, environment);
  const Manifest manifest = read_manifest(directory);
  const Names files = files_of_set(directory, manifest);
  CheckRun run(options, environment.observer);
  run.report().subject = "golden";
  run.before_finish = [&](Report& report) {
    note_unused_recordings(directory, files.size(), report);
  };
  return run.judge_each(files.size(), Suites::one_for_each_case, [&](size_t i) {
    run.announce(files[i]);
    return check_file(directory, manifest, files[i], options.request);
  });
}

Report check_golden(const fs::path& directory) { return check_golden({}, directory, {}); }

Recording record_golden(const RunOptions& options, const fs::path& directory,
                        const Environment& environment) {
  std::optional<GoldenUpdate> update;
  const auto record = options.request.kernel.empty() ? record_again : record_plan;
  Recording recording{record(options, directory, environment, update), std::nullopt};
  if (update && recording.report.status() == Status::pass) recording.changes = update->commit();
  return recording;
}

std::string regenerate_golden(const fs::path& directory) { return recompute_golden(directory, {}); }

std::string recompute_golden(const fs::path& directory, const Request& request) {
  const std::string& kernel = request.kernel;
  const auto operations = kernel.empty() ? all_operations() : std::vector{&find_operation(kernel)};
  const std::string only = canonical_arch(request.arch);
  GoldenUpdate update(directory);
  // A capture cannot be made again, so its old checksum stays and goes on guarding it.
  for (const char* folder : {kCaptures, kFindings, kRecorded}) {
    for (const std::string& file : files_in(directory, folder)) {
      if (update.lists(file)) continue;
      if (judge_file(directory, file, request).status != Status::pass) {
        throw Error(fmt::format("{} does not {} `fp8check verify`", (directory / file).string(),
                                file.starts_with(kFindings) ? "fail" : "pass"));
      }
      update.adopt(file);
    }
  }
  for (const Operation* operation : operations) {
    for (const Arch& each : all_archs()) {
      if (!only.empty() && only != each.name) continue;
      update.put(fmt::format("{}/{}-{}.safetensors", kComputed, operation->name(), each.name),
                 computed_case(*operation, each, request));
    }
  }
  return update.commit();
}

}  // namespace fp8check
