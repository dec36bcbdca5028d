#include "overwrite.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "core/contract.h"
#include "fp8check/check.h"
#include "identify/profile.h"
#include "io/file.h"
#include "report/ci.h"
#include "report/html.h"
#include "report/json.h"
#include "run/golden.h"
#include "run/verify.h"

namespace fp8check::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const fs::path& path, std::string_view why) {
  throw Error(fmt::format("will not write to {}, since {}: name another place, or move it away",
                          path.string(), why));
}

bool has_contents(const fs::path& path) {
  std::error_code ignored;
  return !is_stream(path) && fs::is_regular_file(path, ignored) && !fs::is_empty(path, ignored);
}

// Under whatever name.
bool has_outputs(const Case& saved) {
  const auto inputs = read_as([&] { return find_operation(saved.kernel).inputs(); });
  return std::ranges::any_of(saved.tensors, [&](const auto& one) {
    return inputs ? std::ranges::count(*inputs, one.first) == 0 : is_output(one.first);
  });
}

void check_writable(const fs::path& path, const Options& options) {
  const fs::path folder = path.parent_path();
  if (!folder.empty() && !fs::is_directory(folder)) {
    throw Error(
        fmt::format("cannot write {}: there is no folder {}", path.string(), folder.string()));
  }
  if (fs::is_directory(path)) {
    throw Error(fmt::format("cannot write {}: it is a folder", path.string()));
  }
  Names inputs = options.paths;
  inputs.push_back(options.known_failures);
  for (const std::string& input : inputs) {
    std::error_code ignored;
    if (fs::equivalent(path, input, ignored)) refuse(path, "it is an input of this command");
  }
}

}  // namespace

void check_report_path(const fs::path& path, const Options& options) {
  check_writable(path, options);
  if (!has_contents(path)) return;
  const Tensor file = map_file(path);
  const std::string_view text = bytes_of(file);
  if (is_junit_report(text) || is_html_report(text)) return;
  const std::optional<Report> report = read_as([&] { return parse_report(text); });
  if (!report) refuse(path, "it is there already, and is no report of fp8check's");
  if (options.command != Command::merge || report->merged) return;
  // After `merge --json *.json`, it is one more of the reports that were to be merged.
  const auto first = read_as([&] { return parse_report(bytes_of(map_file(options.paths.at(0)))); });
  if (report->shard || (first && !first->shard)) {
    refuse(path, "it is the report of a run, and not of an earlier merge");
  }
}

void check_summary_path(const fs::path& path, const Options& options) {
  check_writable(path, options);
  if (!has_contents(path)) return;
  const Tensor file = map_file(path);
  const std::string_view text = bytes_of(file);
  // Other programs write to a job's summary too, and GitHub's has no extension.
  const char* of_job = std::getenv("GITHUB_STEP_SUMMARY");
  const bool is_markdown =
      (of_job != nullptr && path == of_job) ||
      std::ranges::count(Names{".md", ".markdown"}, lower_case(path.extension().string())) > 0 ||
      text.find("\n## fp8check: ") != std::string_view::npos;
  if (!is_markdown || text.find('\0') != std::string_view::npos) {
    refuse(path, "it is there already, and is no Markdown file");
  }
}

void check_profile_path(const fs::path& path) {
  if (has_contents(path) && !read_as([&] { return load_profile(path); })) {
    refuse(path, "it is there already, and is no profile");
  }
}

void check_reference_path(const fs::path& path, const fs::path& input) {
  if (!has_contents(path)) return;
  const std::optional<Case> old = read_as([&] { return load_case(path); });
  if (old && has_outputs(*old)) {
    // A program may have put its kernel's outputs into such a file, and kept the metadata.
    const auto moved = [&] { return differences(*old, reference(*old)); };
    if (is_from_reference(*old) && read_as(moved) == "") return;
    refuse(path, "it holds a kernel's outputs");
  }
  if (!old || !fs::equivalent(path, input)) {
    refuse(path, "it is there already, and `reference` did not write it");
  }
}

std::optional<Case> check_generated_path(const fs::path& path) {
  if (!has_contents(path)) return std::nullopt;
  std::optional<Case> old = read_as([&] { return load_case(path); });
  if (old && has_outputs(*old)) refuse(path, "it holds a kernel's outputs");
  if (!old || !old->notes.contains("seed")) {
    refuse(path, "it is there already, and `gen` did not write it");
  }
  return old;
}

}  // namespace fp8check::cli
