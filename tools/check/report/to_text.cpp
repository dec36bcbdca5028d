// The text report: a short one, and a verbose one with every case that did not pass.
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "report/conditions.h"
#include "report/coverage.h"
#include "report/fault_groups.h"
#include "report/findings.h"
#include "report/paths.h"
#include "report/short_pass.h"

namespace fp8check {
namespace {

// How many of each a short report lists.
constexpr size_t kMostWarnings = 10;
constexpr size_t kMostListed = 5;

class TextReport {
 public:
  TextReport(const Report& report, bool verbose) : report_(report), verbose_(verbose) {}

  std::string text() {
    if (report_.cases.empty()) {
      add_warnings();
      return lines_.text() + "NOT RUN: there were no cases.\n";
    }
    if (verbose_) {
      add_everything();
    } else if (report_.status() == Status::pass) {
      add_warnings();
      lines_.append(summarize_pass(report_));
    } else {
      add_trouble();
    }
    lines_.add("{}: {}.{}", outcome_of(report_), subject_of(report_), caveats());
    return lines_.text();
  }

 private:
  void add_trouble() {
    add_faults();
    add_unjudged();
    if (std::ranges::any_of(summarize_paths(report_), &PathSummary::failed)) add_paths();
    add_warnings();
    for (const std::string& line : brief_scope(report_, kLineWidth)) lines_.add("{}", line);
    if (report_.cases.size() == 1) return;
    Names counts;
    for (const auto& [status, label] : {std::pair(Status::fail, "failed"),
                                        {Status::pass, "passed"},
                                        {Status::not_run, "not run"},
                                        {Status::skipped, "skipped"}}) {
      const auto count = std::ranges::count(report_.cases, status, &Verdict::status);
      if (count > 0) counts.push_back(fmt::format("{} {}", count, label));
    }
    lines_.add("{}: {}. For all of them, add --verbose, or call to_text(verbose=True).",
               counted(report_.cases.size(), "case"), fmt::join(counts, ", "));
  }

  void add_everything() {
    add_faults();
    for (const Verdict* verdict : with_status(report_, Status::fail)) {
      lines_.add("FAIL {}", headline(*verdict));
      lines_.append(details_of(*verdict));
    }
    add_known(with_status(report_, Status::fail, true), "known failure", "");
    add_unjudged();
    add_passes(with_status(report_, Status::pass));
    for (const std::string& sentence : findings_of(report_)) lines_.add("{}", sentence);
    add_paths();
    for (const FailureRule& rule : failure_rules(report_))
      lines_.add("fails {}", sentence_of(rule));
    if (const std::string faults = likeliest_of(report_); !faults.empty()) {
      lines_.add("likeliest faults: {}", faults);
    }
    add_warnings();
    if (!report_.versions.empty()) lines_.add("versions: {}", versions_line(report_));
    for (const auto& [label, text] : scope_lines(report_)) lines_.add("{}: {}", label, text);
    lines_.add("{}", totals_of(report_));
  }

  // Calls `add` for each item, or in a short report for the first few.
  template <class Items, class Add>
  void list(const Items& items, size_t most, const Add& add) {
    size_t shown = 0;
    for (const auto& item : items) {
      if (!verbose_ && shown++ == most) {
        return lines_.add("... and {} more; --verbose lists them all", items.size() - most);
      }
      add(item);
    }
  }

  void add_warnings() {
    list(report_.warnings, kMostWarnings,
         [&](const std::string& warning) { lines_.add("warning: {}", warning); });
  }

  void add_faults() {
    lines_.append(describe_faults(report_));
    if (report_.passes_with) {
      lines_.add("passes with {}", passing_keys_of(report_));
      lines_.add("  Declare that only if the kernel is meant to work so.");
    }
    add_known(with_status(report_, Status::pass, true), "NOW PASSES", "remove its entry, ");
  }

  void add_known(const Cases& cases, const char* label, const char* advice) {
    std::map<std::string, Cases> by_entry;
    for (const Verdict* verdict : cases) by_entry[verdict->known].push_back(verdict);
    list(by_entry, kMostListed, [&](const auto& entry) {
      lines_.add("{} {}: {}{}", label, first_of(entry.second), advice, entry.first);
    });
  }

  // Cases that were not judged, by their reason.
  void add_unjudged() {
    for (const Status status : {Status::not_run, Status::skipped}) {
      std::map<std::string, Cases> grouped;
      for (const Verdict* verdict : with_status(report_, status)) {
        grouped[fmt::to_string(fmt::join(verdict->notes, "; "))].push_back(verdict);
      }
      // Why a run is unfinished matters most, then its gaps, and then the commonest reasons.
      std::vector<std::pair<std::string, Cases>> by_reason(grouped.begin(), grouped.end());
      std::ranges::stable_sort(by_reason, std::greater(), [](const auto& entry) {
        const Verdict& first = *entry.second[0];
        return std::tuple(first.name == kUnfinished, first.kernel.empty(), entry.second.size());
      });
      list(by_reason, kMostListed, [&](const auto& entry) {
        const auto& [reason, same] = entry;
        lines_.add("{} {}: {}", name_of(status), first_of(same), reason);
        if (!same[0]->picked.empty()) lines_.add("  kernel: {}", same[0]->picked);
      });
    }
  }

  void add_passes(const Cases& passed) {
    const auto error = [](const Cases& same) {
      if (same[0]->method == Method::bound) return margin_of(same);
      return fmt::format("{} ULP",
                         (*std::ranges::max_element(same, {}, &Verdict::max_ulp))->max_ulp);
    };
    if (passed.size() <= kMostListed) {
      for (const Verdict* verdict : passed) {
        lines_.add("pass {}: {}", headline(*verdict), error({verdict}));
        lines_.append(details_of(*verdict));
      }
      return;
    }
    std::map<std::optional<Method>, Cases> by_method;
    for (const Verdict* verdict : passed) by_method[verdict->method].push_back(verdict);
    for (const auto& [method, same] : by_method) {
      lines_.add("pass {:>9} by {:<7} {}", counted(same.size(), "case"),
                 std::string(method ? name_of(*method) : "") + ":", error(same));
    }
    for (const auto& [schedule, count] : count_by_schedule(passed)) {
      lines_.add("  {} reproduced by {}", count, schedule);
    }
  }

  // Without paths, the kernels that a library says it ran.
  void add_paths() {
    constexpr size_t kLongestName = 200;
    std::vector<PathSummary> paths = summarize_paths(report_);
    if (paths.empty()) {
      for (const std::string& name : distinct(report_, &Verdict::picked)) {
        if (report_.cases.size() > 1) lines_.add("the library ran: {}", name);
      }
      return;
    }
    lines_.add("paths: {}", totals_of(paths));
    if (!verbose_) std::erase_if(paths, [](const PathSummary& path) { return path.failed == 0; });
    list(paths, kMostListed, [&](const PathSummary& path) {
      lines_.add("  {} {}: {}{}; {}", path.failed > 0 ? "FAIL" : "pass",
                 shortened(path.name, kLongestName),
                 path.failed > 0 ? fmt::format("{} of ", path.failed) : "",
                 counted(path.cases, "case"), ranges_in_words(path.dimensions));
    });
  }

  // What the verdict's own line must say too.
  [[nodiscard]] std::string caveats() const {
    std::string text;
    if (const auto& shard = report_.shard) {
      text = fmt::format(" Only shard {}/{}.", shard->index, shard->count);
    }
    const Status status = report_.status();
    if (status == Status::fail && report_.cases.back().name == kUnfinished) {
      text += " The run stopped early.";
    }
    const auto count = [&](const char* label, const Cases& cases) {
      if (cases.empty()) return;
      text +=
          fmt::format(" {}: {} of {}.", label, cases.size(), counted(report_.cases.size(), "case"));
    };
    const Cases known = with_status(report_, Status::fail, true);
    // A short report has counted them in the line before.
    if (verbose_) count("Skipped", with_status(report_, Status::skipped));
    count("Known to fail", known);
    count("Listed as known to fail, but passing", with_status(report_, Status::pass, true));
    if (status == Status::not_run && !known.empty() && with_status(report_, Status::pass).empty()) {
      text += " No case passed: add a shape or a row that the kernel gets right.";
    }
    return text;
  }

  const Report& report_;
  bool verbose_;
  Lines lines_;
};

}  // namespace

std::string Report::to_text(bool verbose) const { return TextReport(*this, verbose).text(); }

}  // namespace fp8check
