#include "run/golden.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/contract.h"
#include "core/limits.h"
#include "fp8check/check.h"
#include "io/checksum.h"
#include "io/file.h"
#include "judge/comparison.h"
#include "report/coverage.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kComputed = "computed";
constexpr const char* kCaptures = "captures";
constexpr const char* kFindings = "findings";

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

Verdict judge_file(const fs::path& directory, const std::string& file) {
  const Case stored = load_case(directory / file);
  check_limits(stored);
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

Case computed_case(const Operation& operation, const Arch& arch) {
  Request request;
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

}  // namespace

Names files_in(const fs::path& directory, const char* folder) {
  Names files;
  if (!fs::is_directory(directory / folder)) return files;
  for (const fs::path& file : safetensors_in(directory / folder)) {
    files.push_back(folder / file.filename());
  }
  return files;
}

GoldenSet::GoldenSet(const fs::path& directory)
    : directory_(directory), manifest_(read_manifest(directory)) {}

Names GoldenSet::files() const {
  Manifest all = manifest_;
  for (const char* folder : {kComputed, kCaptures, kFindings, kRecorded}) {
    for (const std::string& file : files_in(directory_, folder)) all.try_emplace(file);
  }
  Names names;
  for (const auto& entry : all) names.push_back(entry.first);
  return names;
}

Verdict GoldenSet::check(const std::string& file) const {
  Verdict verdict;
  verdict.name = fs::path(file).stem();
  if (!manifest_.contains(file)) {
    add_failure(verdict, "it is not in the manifest: `fp8check golden regen` adds it");
  } else if (!fs::exists(directory_ / file)) {
    add_failure(verdict, "it is in the manifest, but missing");
  } else if (checksum_of(directory_ / file) != manifest_.at(file)) {
    add_failure(verdict, "its bytes have changed since the manifest was written");
  } else {
    verdict = judge_file(directory_, file);
  }
  return verdict;
}

void GoldenSet::note_unused_recordings(Report& report) const {
  const size_t recordings = files_in(directory_, kRecorded).size();
  if (recordings == 0) return;
  const std::string why =
      "no kernel was run: name one with --plugin, --impl or --backend, to compare it with the "
      "recorded outputs";
  if (recordings < files().size()) return report.warnings.push_back(why);
  report.cases.push_back(not_run(kRecorded, why));
}

std::string recorded_name(const Case& made, const Request& typed) {
  std::string name = fmt::format("{}/{}-{}", kRecorded, made.name, made.arch);
  if (!typed.keys.empty() || typed.seed != Request().seed) {
    const uint64_t digest = checksum(fmt::format("{} {}", typed.keys, typed.seed));
    name += fmt::format("-{:06x}", digest >> 40);
  }
  return name + ".safetensors";
}

Report check_golden(const fs::path& directory) {
  const GoldenSet set(directory);
  Report report;
  report.subject = "golden";
  for (const std::string& file : set.files()) report.cases.push_back(set.check(file));
  set.note_unused_recordings(report);
  return report;
}

std::string regenerate_golden(const fs::path& directory) {
  return recompute_golden(directory, "", "");
}

std::string recompute_golden(const fs::path& directory, const std::string& kernel,
                             const std::string& arch) {
  const auto operations = kernel.empty() ? all_operations() : std::vector{&find_operation(kernel)};
  const std::string only = arch.empty() ? "" : std::string(find_arch(arch).name);
  GoldenUpdate update(directory);
  // A capture cannot be made again, so its old checksum stays and goes on guarding it.
  for (const char* folder : {kCaptures, kFindings, kRecorded}) {
    for (const std::string& file : files_in(directory, folder)) {
      if (update.lists(file)) continue;
      if (judge_file(directory, file).status != Status::pass) {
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
                 computed_case(*operation, each));
    }
  }
  return update.commit();
}

}  // namespace fp8check
