#include "report_writer.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "io/file.h"
#include "io/text.h"
#include "report/coverage.h"
#include "report/files.h"

namespace fp8check::cli {
namespace {

namespace fs = std::filesystem;

std::string to_json(const Report& report) { return report.to_json(); }

Names inputs_of(const Options& options) {
  Names inputs = options.paths;
  inputs.push_back(options.known_failures);
  return inputs;
}

void check_summary_path(const fs::path& path, const Options& options) {
  check_writable(path, inputs_of(options));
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
    refuse_to_write(path, "it is there already, and is no Markdown file");
  }
}

}  // namespace

void check_report_path(const fs::path& path, const Options& options) {
  check_writable(path, inputs_of(options));
  if (!has_contents(path)) return;
  const Tensor file = map_file(path);
  const std::string_view text = bytes_of(file);
  if (is_junit_report(text) || is_html_report(text)) return;
  const std::optional<Report> report = read_as([&] { return parse_report(text); });
  if (!report) refuse_to_write(path, "it is there already, and is no report of fp8check's");
  if (options.command != Command::merge || report->merged) return;
  // After `merge --json *.json`, it is one more of the reports that were to be merged.
  const auto first = read_as([&] { return parse_report(bytes_of(map_file(options.paths.at(0)))); });
  if (report->shard || (first && !first->shard)) {
    refuse_to_write(path, "it is the report of a run, and not of an earlier merge");
  }
}

ReportWriter::ReportWriter(const Options& options, Report heading) : options_(options) {
  if (!options.json.empty() && options.json != "-") files_.push_back({options.json, to_json});
  if (!options.junit.empty()) files_.push_back({options.junit, to_junit});
  if (!options.html.empty()) files_.push_back({options.html, to_html});
  for (const File& file : files_) {
    if (file.path == "-") throw Error("only --json can go to standard output");
    if (is_stream(file.path)) continue;
    const auto place = [](const File& one) { return fs::weakly_canonical(fs::absolute(one.path)); };
    if (std::ranges::count(files_, place(file), place) > 1) {
      throw Error("two reports cannot both go to " + file.path);
    }
    check_report_path(file.path, options);
  }
  heading.cases = {
      not_run(std::string(kUnfinished), "the run is still going on, or did not start")};
  for (const File& file : files_) {
    if (!is_stream(file.path)) write_file(file.path, {file.render(heading)});
  }
  check_summary_path(options.summary, options);
  if (!options.known_failures.empty()) {
    known_ = KnownFailures(bytes_of(map_file(options.known_failures)), options.known_failures);
  }
  output_ = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
}

ReportWriter::~ReportWriter() { close(output_); }

void ReportWriter::mark_known(Report& report) const {
  if (known_) known_->apply(report, report.is_whole());
}

void ReportWriter::summarize(const Report& report) const {
  if (!options_.summary.empty()) return append_to_file(options_.summary, to_markdown(report));
  const char* usual = std::getenv("GITHUB_STEP_SUMMARY");
  try {
    if (usual != nullptr && *usual != 0) append_to_file(usual, to_markdown(report));
  } catch (const Error& error) {
    // Nobody asked for it, and a container may have the variable without the file.
    fmt::print(stderr, "fp8check: no job summary: {}\n", printable(error.what()));
  }
}

int ReportWriter::write(Report report, bool prints) const {
  mark_known(report);
  std::string trouble;
  const auto attempt = [&](const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      if (trouble.empty()) trouble = error.what();
    }
  };
  // Files come first, since a closed pipe ends the process.
  for (const File& file : files_) attempt([&] { write_file(file.path, {file.render(report)}); });
  attempt([&] { summarize(report); });
  const bool as_json = options_.json == "-";
  if ((prints || as_json) &&
      !write_all(output_, as_json ? report.to_json() : report.to_text(options_.verbose))) {
    throw Error("cannot write to standard output");
  }
  if (!trouble.empty()) throw Error(trouble);
  constexpr std::array kStatuses{0, 1, 3};
  return kStatuses.at(static_cast<size_t>(report.status()));
}

void ReportWriter::write_partial(Report report) const {
  try {
    mark_known(report);
    for (const File& file : files_) {
      if (!is_stream(file.path)) write_file(file.path, {file.render(report)});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): write() will tell of it
  }
}

void withdraw_report(const std::string& path, const std::string& why) {
  try {
    Report report;
    report.cases = {not_run(std::string(kUnfinished), why)};
    const Tensor file = map_file(path);
    if (is_junit_report(bytes_of(file))) return write_file(path, {to_junit(report)});
    if (is_html_report(bytes_of(file))) return write_file(path, {to_html(report)});
    report.shard = parse_report(bytes_of(file)).shard;
    write_file(path, {report.to_json()});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then it is no report of ours
  }
}

}  // namespace fp8check::cli
