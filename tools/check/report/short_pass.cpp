#include "report/short_pass.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "report/coverage.h"
#include "report/findings.h"
#include "report/paths.h"

namespace fp8check {
namespace {

constexpr size_t kMostPassLines = 5;

std::string cut_to_width(const std::string& line) {
  return line.size() <= kLineWidth ? line
                                   : shortened(line, kLineWidth - std::string_view("...").size());
}

// As many sentences as fit. A long one goes on in the next line, if there is one.
Names filled_lines(const Names& sentences, size_t room) {
  Names lines;
  for (std::string sentence : sentences) {
    if (!lines.empty() && lines.back().size() + 1 + sentence.size() <= kLineWidth) {
      lines.back() += ' ' + sentence;
      continue;
    }
    while (sentence.size() > kLineWidth && lines.size() + 1 < room) {
      const size_t after_colon = sentence.rfind(": ", kLineWidth - 1) + 1;  // 0 if there is none
      const size_t end =
          after_colon >= kLineWidth / 2 ? after_colon : sentence.rfind(' ', kLineWidth);
      if (end == std::string::npos || end < kLineWidth / 2) break;
      lines.push_back(sentence.substr(0, end));
      sentence.replace(0, end, " ");
    }
    if (lines.size() < room) lines.push_back(cut_to_width(sentence));
  }
  return lines;
}

std::string how_judged(const Cases& passed) {
  Cases bounded;
  size_t equal = 0;
  double most_ulps = 0;  // where the contract allows several results
  for (const Verdict* verdict : passed) {
    if (verdict->method == Method::bound) {
      bounded.push_back(verdict);
    } else if (verdict->method) {
      ++equal;
      most_ulps = std::max(most_ulps, verdict->max_ulp);
    }
  }
  Names ways;
  const auto add = [&](size_t count, const std::string& way) {
    if (count > 0) ways.push_back(count == passed.size() ? way : fmt::format("{} {}", count, way));
  };
  add(equal, most_ulps == 0 ? "bit for bit"
                            : fmt::format("within the {} ULP that the contract allows", most_ulps));
  add(bounded.size(), "within error bounds" + brief_margin_of(bounded));
  return fmt::format("{} passed{}{}.", counted(passed.size(), "case"), ways.empty() ? "" : ": ",
                     fmt::join(ways, ", "));
}

struct Untested {
  std::string what, why;
};

std::vector<Untested> untested_in(const Report& report) {
  std::vector<Untested> all;
  const auto add_refusals = [&](bool strides) {
    if (const Refusals refused = refusals_in(report, strides); !refused.counts.empty()) {
      all.push_back({first_few(refused.counts, 2) + " (refused)", refused.reason});
    }
  };
  if (const Cases skipped = with_status(report, Status::skipped); !skipped.empty()) {
    std::map<std::string, size_t> reasons;
    for (const Verdict* verdict : skipped) {
      ++reasons[verdict->notes.empty() ? "" : verdict->notes.front()];
    }
    const auto& [reason, count] =
        *std::ranges::max_element(reasons, {}, [](const auto& entry) { return entry.second; });
    all.push_back({counted(skipped.size(), "skipped case"),
                   reasons.size() == 1 ? reason : fmt::format("in {}, {}", count, reason)});
  }
  // A probe that is refused skips its case, unless that is a table's row and has further probes.
  const auto lacks_a_probe = [](const Verdict* verdict) {
    return std::ranges::count(verdict->refused, "strided", &Refused::what) <
           std::ssize(verdict->refused);
  };
  if (std::ranges::any_of(with_status(report, Status::pass), lacks_a_probe)) add_refusals(false);
  add_refusals(true);
  if (const Names& large = report.scope.left_out; !large.empty()) {
    all.push_back({counted(large.size(), "case") + " too large for this run",
                   "--case " + large.front() + " runs one"});
  }
  for (const FollowUp& used : report.scope.follow_ups) {
    for (const auto& [heading, items] : used.left) {
      all.push_back({fmt::format("{} ({})", heading, items.size()), ""});
    }
  }
  return all;
}

// Each with its reason if there are lines enough, and otherwise all in one.
Names untested_lines(const std::vector<Untested>& all, size_t room) {
  Names things;
  for (const Untested& one : all) things.push_back(one.what);
  if (all.size() > room) return {fmt::format("not tested: {}", fmt::join(things, "; "))};
  Names lines;
  size_t left = all.size();
  for (const auto& [what, why] : all) {
    const std::string text = fmt::format("not tested: {}{}{}", what, why.empty() ? "" : ": ", why);
    const Names own = filled_lines({text}, room - lines.size() - --left);
    lines.insert(lines.end(), own.begin(), own.end());
  }
  return lines;
}

// A lone case's notes, findings_of(), and what a verbose report has in tables.
Names remarks_on(const Report& report, const Cases& passed) {
  Names remarks;
  if (passed.size() == 1) {
    for (const std::string& note : passed[0]->notes) remarks.push_back("Note: " + note + '.');
  }
  std::ranges::copy(findings_of(report), std::back_inserter(remarks));
  const std::set<std::string> picked = distinct(report, &Verdict::picked);
  if (const size_t paths = summarize_paths(report).size(); paths > 0) {
    remarks.push_back(counted(paths, "code path") + " ran.");
  } else if (!picked.empty()) {
    remarks.push_back("The library ran " + first_few({picked.begin(), picked.end()}, 1) + '.');
  }
  const std::map<std::string, size_t> schedules = count_by_schedule(passed);
  if (schedules.size() == 1) {
    const auto& [schedule, count] = *schedules.begin();
    remarks.push_back(count == passed.size()
                          ? fmt::format("Reproduced by {}.", schedule)
                          : fmt::format("{} reproduced by {}.", counted(count, "case"), schedule));
  }
  return remarks;
}

}  // namespace

std::string summarize_pass(const Report& report) {
  const Cases passed = with_status(report, Status::pass);
  const Names remarks = remarks_on(report, passed);
  const Names scope = brief_scope(report, kLineWidth);
  const size_t room = kMostPassLines - 1 - scope.size();
  const Names untested = untested_lines(untested_in(report), room - (remarks.empty() ? 0 : 1));
  Lines lines;
  for (const Names& part : {Names{how_judged(passed)},
                            filled_lines(remarks, room - untested.size()), scope, untested}) {
    for (const std::string& line : part) lines.add("{}", line);
  }
  return lines.text();
}

}  // namespace fp8check
