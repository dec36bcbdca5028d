// The JUnit and Markdown reports.
#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "faults/advice.h"
#include "io/text.h"
#include "report/conditions.h"
#include "report/coverage.h"
#include "report/files.h"
#include "report/lines.h"
#include "report/paths.h"

namespace fp8check {
namespace {

constexpr size_t kMostRows = 50;
constexpr size_t kLongestCell = 200;

// Nothing in a <code> element becomes a link, a mention or an emoji, but Markdown applies there.
std::string code(std::string_view text) {
  if (text.empty()) return "";
  return fmt::format("<code>{}</code>", with_references(printable(shortened(text, kLongestCell)),
                                                        "<>&\"\\`*_~[]()|$!#:@."));
}

// The JUnit element for a case that did not simply pass, and its message.
std::pair<std::string_view, std::string> outcome(const Verdict& verdict) {
  const std::string notes = fmt::to_string(fmt::join(verdict.notes, "; "));
  if (!verdict.known.empty()) {
    if (is_surprise(verdict))
      return {"failure", "it now passes: remove its entry, " + verdict.known};
    return {"skipped", "known failure: " + verdict.known};
  }
  if (verdict.status == Status::fail) {
    const bool judged = verdict.wrong > 0 || !verdict.diagnosis.empty();
    return {"failure", judged ? headline(verdict) : notes};
  }
  if (verdict.status == Status::pass) return {};
  return {verdict.status == Status::skipped ? "skipped" : "error", notes};
}

std::string advice_on(const Verdict& verdict) {
  Lines lines;
  for (const std::string& kind : verdict.confirmed) {
    const auto [wrong, remedy] = advice_for(kind);
    if (!wrong.empty()) lines.add("  {}: {}. {}", kind, wrong, remedy);
  }
  return lines.text();
}

// An indented block has no end that its text could fake.
std::string code_block(const std::string& text) {
  std::string block;
  std::istringstream lines(shortened(text, 1 << 18));
  for (std::string line; std::getline(lines, line);) block += "    " + line + '\n';
  return block;
}

std::string test_case(const Verdict& verdict) {
  std::string text =
      fmt::format(R"(    <testcase classname="fp8check{}{}" name="{}" time="0")",
                  verdict.kernel.empty() ? "" : "." + xml_text(verdict.kernel),
                  verdict.arch.empty() ? "" : "." + xml_text(verdict.arch), xml_text(verdict.name));
  if (verdict.row) {
    text += fmt::format(R"( file="{}" line="{}")", xml_text(verdict.row->file), verdict.row->line);
  }
  const auto [element, message] = outcome(verdict);
  const std::string details = xml_lines(advice_on(verdict) + details_of(verdict));
  if (element.empty() && details.empty()) return text + "/>\n";
  return fmt::format("{0}>\n      <{1}{2}>{3}</{1}>\n    </testcase>\n", text,
                     element.empty() ? "system-out" : element,
                     element.empty() ? "" : fmt::format(R"( message="{}")", xml_text(message)),
                     details);
}

std::vector<std::pair<std::string, std::string>> properties_of(const Report& report) {
  std::vector<std::pair<std::string, std::string>> all{{"subject", report.subject}};
  if (!report.device.empty()) all.emplace_back("device", report.device);
  if (report.seed) all.emplace_back("seed", std::to_string(*report.seed));
  if (report.shard) {
    all.emplace_back("shard", fmt::format("{}/{}", report.shard->index, report.shard->count));
  }
  std::ranges::copy(scope_lines(report), std::back_inserter(all));
  if (const auto paths = summarize_paths(report); !paths.empty()) {
    all.emplace_back("paths", totals_of(paths));
  }
  for (const FailureRule& rule : failure_rules(report))
    all.emplace_back("fails", sentence_of(rule));
  if (report.passes_with) all.emplace_back("passes with", passing_keys_of(report));
  for (const auto& [name, number] : versions_of(report))
    all.emplace_back("version." + name, number);
  return all;
}

}  // namespace

std::string to_junit(const Report& report) {
  std::map<std::string_view, size_t> counts;
  std::string cases;
  const auto add = [&](const Verdict& verdict) {
    ++counts[outcome(verdict).first];
    ++counts["tests"];
    cases += test_case(verdict);
  };
  std::ranges::for_each(report.cases, add);
  // To a JUnit reader, no cases or only skipped ones are a pass.
  if (report.status() == Status::not_run && counts["error"] == 0) {
    Verdict nothing = not_run("nothing-judged", "no case passed");
    nothing.notes.insert(nothing.notes.end(), report.warnings.begin(), report.warnings.end());
    add(nothing);
  }
  std::string properties =
      fmt::format("      <property name=\"verdict\" value=\"{}\"/>\n", name_of(report.status()));
  for (const auto& [name, value] : properties_of(report)) {
    properties += fmt::format("      <property name=\"{}\" value=\"{}\"/>\n", xml_text(name),
                              xml_text(value));
  }
  std::string warnings;
  for (const std::string& warning : report.warnings)
    warnings += "warning: " + xml_text(warning) + '\n';
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites {0}>
  <testsuite {0} skipped="{1}">
    <properties>
{2}    </properties>
{3}    <system-err>{4}</system-err>
  </testsuite>
</testsuites>
)",
                     fmt::format(R"(name="fp8check" tests="{}" failures="{}" errors="{}" time="0")",
                                 counts["tests"], counts["failure"], counts["error"]),
                     counts["skipped"], properties, cases, warnings);
}

bool is_junit_report(std::string_view text) {
  return text.starts_with("<?xml") && text.find(R"(<testsuites name="fp8check")") < 100;
}

std::string to_markdown(const Report& report) {
  std::string text =
      fmt::format("\n## fp8check: {}\n\n{}\n\n{}\n<details><summary>Details</summary>\n\n{}\n\n",
                  outcome_of(report), code(subject_of(report)), code_block(report.to_text()),
                  totals_of(report));
  for (const auto& [name, value] : properties_of(report)) {
    text += fmt::format("- {}: {}\n", code(name), code(value));
  }
  size_t rows = 0;
  for (const std::string_view wanted : {"failure", "error"}) {
    for (const Verdict& verdict : report.cases) {
      const auto [element, message] = outcome(verdict);
      if (element != wanted || ++rows > kMostRows) continue;
      if (rows == 1) text += "\n| Verdict | Case | Row | Why |\n|---|---|---|---|\n";
      const std::string_view why = std::string_view(message).substr(
          message.starts_with(verdict.name + " ") ? verdict.name.size() + 1 : 0);
      text += fmt::format("| {} | {} | {} | {} |\n", name_of(verdict.status), code(verdict.name),
                          code(row_of(verdict)), code(why));
    }
  }
  if (rows > kMostRows) text += fmt::format("\nAnd {} more.\n", rows - kMostRows);
  return text + "\n</details>\n";
}

}  // namespace fp8check
