// Golden sets: see docs/golden.md. Files are named by their path within the set.
#pragma once

#include <filesystem>
#include <string>

#include "io/manifest.h"
#include "run/options.h"

namespace fp8check {

// The folder of what a subject computed.
constexpr const char* kRecorded = "recorded";

// `golden check`: of every file, or if a subject is named, of that against its recorded outputs.
Report check_golden(const RunOptions& options, const std::filesystem::path& directory,
                    const Environment& environment);

// regenerate_golden(), for the request's kernel or arch unless that is empty.
std::string recompute_golden(const std::filesystem::path& directory, const Request& request);

struct Recording {
  Report report;
  std::optional<std::string> changes;  // none unless the subject passed
};

// `golden regen` with a subject: on the request's plan, or with no kernel on what is recorded.
Recording record_golden(const RunOptions& options, const std::filesystem::path& directory,
                        const Environment& environment);

// Which tensors have other bits, in how many elements and by how many ULPs; empty if none has.
std::string differences(Case before, Case after);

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
