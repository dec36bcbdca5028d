// Golden sets: see docs/golden.md. Files are named by their path within the set.
#pragma once

#include <filesystem>
#include <string>

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "io/manifest.h"
#include "numerics/names.h"

namespace fp8check {

// The folder of what a subject computed.
constexpr const char* kRecorded = "recorded";

Names files_in(const std::filesystem::path& directory, const char* folder);

// Where a subject's outputs for a planned case go. `typed` is the request as the user gave it.
std::string recorded_name(const Case& made, const Request& typed);

// Which tensors have other bits, in how many elements and by how many ULPs; empty if none has.
std::string differences(Case before, Case after);

// regenerate_golden(), for one kernel or arch unless that is empty.
std::string recompute_golden(const std::filesystem::path& directory, const std::string& kernel,
                             const std::string& arch);

class GoldenSet {
 public:
  explicit GoldenSet(const std::filesystem::path& directory);

  // Those in the manifest, and those that should be.
  [[nodiscard]] Names files() const;
  [[nodiscard]] Verdict check(const std::string& file) const;

  // For a check with no kernel, which says nothing about the kernel that was recorded.
  void note_unused_recordings(Report& report) const;

 private:
  std::filesystem::path directory_;
  Manifest manifest_;
};

// Changes to a set. All are written in full, beside it, before the first takes its place.
class GoldenUpdate {
 public:
  explicit GoldenUpdate(const std::filesystem::path& directory);
  ~GoldenUpdate();
  GoldenUpdate(const GoldenUpdate&) = delete;
  GoldenUpdate& operator=(const GoldenUpdate&) = delete;

  [[nodiscard]] bool lists(const std::string& file) const { return manifest_.contains(file); }

  // Lists a file that is there already.
  void adopt(const std::string& file);

  // Throws Error rather than replace what a GPU, or another subject, computed.
  void put(const std::string& file, const Case& made);

  // Says what changed.
  std::string commit();

 private:
  std::filesystem::path directory_;
  std::filesystem::path staging_;
  int lock_ = -1;
  Manifest manifest_;
  Names staged_;
  std::string changes_;
};

}  // namespace fp8check
