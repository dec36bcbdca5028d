// Golden sets: see docs/golden.md.
#include <fmt/format.h>

#include <algorithm>

#include "contract.h"
#include "fp8check/check.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/manifest.h"
#include "judge/tally.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kComputed = "computed";
constexpr const char* kCaptures = "captures";
constexpr const char* kFindings = "findings";

std::string checksum_of(const fs::path& path) {
  const Tensor file = map_file(path);
  return fmt::format("{:016x}", checksum(bytes_of(file)));
}

// Relative to the set.
Names files_in(const fs::path& directory, const char* folder) {
  Names files;
  if (!fs::is_directory(directory / folder)) return files;
  for (const fs::path& file : safetensors_in(directory / folder)) {
    files.push_back(folder / file.filename());
  }
  return files;
}

// A finding holds while its wrong outputs fail.
Verdict still_caught(const Verdict& found) {
  Verdict verdict;
  verdict.name = found.name;
  verdict.kernel = found.kernel;
  verdict.arch = found.arch;
  verdict.method = found.method;
  verdict.status = Status::pass;
  if (found.status != Status::fail) add_fault(verdict, "", "its wrong outputs no longer fail");
  return verdict;
}

Verdict judge_file(const fs::path& directory, const std::string& file) {
  const Case stored = load_case(directory / file);
  Verdict verdict = verify(stored);
  if (file.starts_with(kFindings)) return still_caught(verdict);
  if (verdict.status == Status::skipped) add_fault(verdict, "", "all-zero output would pass");
  if (!file.starts_with(kComputed) || verdict.status != Status::pass) return verdict;
  const Case computed = reference(stored);
  for (const auto& [name, tensor] : computed.tensors) {
    if (bytes_of(tensor) != bytes_of(stored.tensors.at(name))) {
      add_fault(verdict, "", fmt::format("the reference now gives other bits for '{}'", name));
    }
  }
  if (!find_operation(computed.kernel).agrees_with_oracle(computed)) {
    add_fault(verdict, "", "the reference disagrees with exact arithmetic");
  }
  return verdict;
}

Verdict check_file(const fs::path& directory, const std::string& file, const Manifest& manifest) {
  Verdict verdict;
  verdict.name = fs::path(file).stem();
  if (!manifest.contains(file)) {
    add_fault(verdict, "", "it is not in the manifest: `fp8check golden regen` adds it");
  } else if (!fs::exists(directory / file)) {
    add_fault(verdict, "", "it is in the manifest, but missing");
  } else if (checksum_of(directory / file) != manifest.at(file)) {
    add_fault(verdict, "", "its bytes have changed since the manifest was written");
  } else {
    verdict = judge_file(directory, file);
  }
  return verdict;
}

Case computed_case(const Operation& operation, const Arch& arch) {
  Request request;
  request.kernel = operation.name();
  request.arch = arch.name;
  request.shapes = {fmt::to_string(fmt::join(operation.golden_shape(), "x"))};
  const std::vector<PlannedCase> cases = plan(request);
  const auto realistic = std::find_if(cases.begin(), cases.end(), [&](const PlannedCase& planned) {
    return planned.name.starts_with(operation.name() + "-realistic");
  });
  Case computed = reference(realistic->make());
  if (!operation.agrees_with_oracle(computed)) {
    throw Error(fmt::format("the {} reference for {} disagrees with exact arithmetic",
                            operation.name(), arch.name));
  }
  return computed;
}

}  // namespace

Report check_golden(const fs::path& directory) {
  const Manifest manifest = read_manifest(directory);
  Manifest all = manifest;
  for (const char* folder : {kComputed, kCaptures, kFindings}) {
    for (const std::string& file : files_in(directory, folder)) all.try_emplace(file);
  }
  Report report;
  report.subject = "golden";
  for (const auto& entry : all)
    report.cases.push_back(check_file(directory, entry.first, manifest));
  return report;
}

std::string regenerate_golden(const fs::path& directory) {
  const Manifest before = has_manifest(directory) ? read_manifest(directory) : Manifest{};
  // A capture cannot be made again, so its old checksum stays and goes on guarding it.
  Manifest after = before;
  for (const auto& [folder, outcome] : {std::pair(kCaptures, "pass"), {kFindings, "fail"}}) {
    for (const std::string& file : files_in(directory, folder)) {
      if (before.contains(file)) continue;
      if (judge_file(directory, file).status != Status::pass) {
        throw Error(
            fmt::format("{} does not {} `fp8check verify`", (directory / file).string(), outcome));
      }
      after[file] = checksum_of(directory / file);
    }
  }
  std::map<std::string, Case> computed;
  for (const Operation* operation : all_operations()) {
    for (const Arch& arch : all_archs()) {
      computed[fmt::format("{}/{}-{}.safetensors", kComputed, operation->name(), arch.name)] =
          computed_case(*operation, arch);
    }
  }
  fs::create_directories(directory / kComputed);
  for (const auto& [file, made] : computed) {
    save_case(made, directory / file);
    after[file] = checksum_of(directory / file);
  }
  write_manifest(after, directory);

  std::string changes;
  for (const auto& [file, sum] : after) {
    if (!before.contains(file)) changes += "added " + file + '\n';
    if (before.contains(file) && before.at(file) != sum) changes += "changed " + file + '\n';
  }
  return changes.empty() ? "nothing changed\n" : changes;
}

}  // namespace fp8check
