#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/contract.h"
#include "io/file.h"
#include "io/text.h"
#include "run/golden.h"
#include "run/verify.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

std::string difference(const std::string& name, const Tensor& before, const Tensor& after) {
  if (before.dtype() != after.dtype() || before.shape() != after.shape()) {
    return fmt::format("'{}' has another type or shape", name);
  }
  if (bytes_of(before) == bytes_of(after)) return "";
  int64_t moved = 0;
  double most = 0;
  for (int64_t i = 0; i < before.size(); ++i) {
    if (before.code(i) == after.code(i)) continue;
    ++moved;
    most = std::max(most, ulp_distance(before.dtype(), before.code(i), after.code(i)));
  }
  return fmt::format("{} of {} elements of '{}' moved, {}", moved, before.size(), name,
                     std::isinf(most) ? "to or from NaN" : fmt::format("by up to {} ULP", most));
}

// Padding holds whatever the buffers did.
void clear_padding(Case& stored) {
  try {
    Case complete = with_complete_contract(stored);
    const Operation& operation = find_operation(complete.kernel);
    for (const auto& [name, spec] : operation.outputs(complete)) {
      expect_tensor(complete, name, {spec.dtype}, spec.shape, "");
    }
    operation.reset_padding(complete);
    stored.tensors = complete.tensors;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a malformed case is compared as it is
  }
}

std::string note_of(const Case& stored, const char* key) {
  return stored.notes.contains(key) ? stored.notes.at(key) : "";
}

// What computed a case, but for the details after a colon.
std::string origin_of(const Case& stored) {
  const std::string source = note_of(stored, "source");
  const std::string origin = is_from_reference(stored) ? "fp8check's reference"
                             : source.empty()          ? "an unnamed kernel"
                                                       : source;
  return origin + (stored.notes.contains("device") ? " on a GPU" : "");
}

}  // namespace

std::string differences(Case before, Case after) {
  clear_padding(before);
  clear_padding(after);
  Names outputs;
  Names inputs;
  for (const auto& [name, tensor] : after.tensors) {
    const std::string said = before.tensors.contains(name)
                                 ? difference(name, before.tensors.at(name), tensor)
                                 : fmt::format("'{}' is new", name);
    if (!said.empty())
      (is_output(name) ? outputs : inputs).push_back(is_output(name) ? said : name);
  }
  for (const auto& entry : before.tensors) {
    if (!after.tensors.contains(entry.first)) outputs.push_back("'" + entry.first + "' is gone");
  }
  if (!inputs.empty()) {
    outputs.insert(outputs.begin(), fmt::format("other inputs ({})", fmt::join(inputs, ", ")));
  }
  return fmt::to_string(fmt::join(outputs, "; "));
}

GoldenUpdate::GoldenUpdate(const fs::path& directory)
    : directory_(directory), staging_(directory / ".staging") {
  fs::create_directories(directory);
  lock_ = open(directory.c_str(), O_RDONLY | O_CLOEXEC);
  try {
    if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw Error("another `golden regen` is at work in " + directory.string());
    }
    if (has_manifest(directory)) manifest_ = read_manifest(directory);
    fs::remove_all(staging_);  // of a run that was killed
  } catch (...) {
    close(lock_);
    throw;
  }
}

GoldenUpdate::~GoldenUpdate() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
  close(lock_);
}

void GoldenUpdate::adopt(const std::string& file) {
  const std::string sum = checksum_of(directory_ / file);
  if (!lists(file) || manifest_.at(file) != sum) {
    changes_ += printable((lists(file) ? "listed anew " : "added ") + file) + '\n';
  }
  manifest_[file] = sum;
}

void GoldenUpdate::put(const std::string& file, const Case& made) {
  const fs::path target = directory_ / file;
  const std::optional<Case> old = read_as([&] { return load_case(target); });
  if (old && origin_of(*old) != origin_of(made)) {
    throw Error(
        fmt::format("{} holds the outputs of {}, which those of {} never replace: move it, or use "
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

std::string GoldenUpdate::commit() {
  if (changes_.empty()) return "nothing changed\n";
  fs::create_directories(staging_);
  write_manifest(manifest_, staging_);
  staged_.emplace_back(kManifestName);
  for (const std::string& file : staged_) fs::create_directories((directory_ / file).parent_path());
  for (const std::string& file : staged_) fs::rename(staging_ / file, directory_ / file);
  return changes_;
}

}  // namespace fp8check
