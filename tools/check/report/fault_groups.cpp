#include "report/fault_groups.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "faults/advice.h"
#include "faults/diagnosis.h"
#include "report/conditions.h"
#include "report/coverage.h"

namespace fp8check {
namespace {

constexpr size_t kMostFaultsInFull = 2;
constexpr size_t kMostFaults = 8;
constexpr size_t kMostExamples = 3;  // of elements, rows and probes
constexpr size_t kLeastCasesOfASuspect = 3;

struct FaultGroup {
  // The kind of fault. If none was diagnosed, it is empty, and `symptom` may say what happened
  // instead, as for a crash. That has no details, so it is the same in every case.
  std::string kind, symptom;
  Cases cases{};
  // The cases that confirm the kind, or that crashed. A group with none may be no more than
  // another group's fault, on data that cannot show which it is.
  Cases certain{};
};

bool has_name(const Names& names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

// The start of a note, without the numbers that differ from case to case.
std::string symptom_in(std::string note) {
  note.resize(std::min({note.size(), note.find(": "), note.find(" ("), note.find(" [")}));
  std::erase_if(note, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return note;
}

// The run's kinds of fault: those that some case confirms, and then the likeliest.
Names ranked_kinds(const Report& report, const Cases& failed) {
  Names kinds = likeliest_faults(report);
  std::ranges::stable_partition(kinds, [&](const std::string& kind) {
    return std::ranges::any_of(failed,
                               [&](const Verdict* one) { return has_name(one->confirmed, kind); });
  });
  return kinds;
}

struct Cause {
  std::string kind, symptom;
  bool is_certain;
};

// Each separate thing that is certainly wrong with a case, or else the best guess.
std::vector<Cause> causes_of(const Verdict& verdict, const Names& ranked) {
  std::vector<Cause> causes;
  for (const std::string& kind : verdict.confirmed) causes.push_back({kind, "", true});
  for (const std::string& note : verdict.notes) {
    if (note.starts_with(kLaterCrashNote)) causes.push_back({"", symptom_in(note), true});
  }
  if (!causes.empty()) return causes;
  const auto kind = std::ranges::find_first_of(ranked, verdict.diagnosis);
  if (kind != ranked.end()) return {{*kind, "", !verdict.method}};
  const bool has_symptom = verdict.wrong == 0 && !verdict.notes.empty();
  return {{"", has_symptom ? symptom_in(verdict.notes.front()) : "", !verdict.method}};
}

const Cases& clearest_cases(const FaultGroup& group) {
  return group.certain.empty() ? group.cases : group.certain;
}

// The smallest, among those that the user can best repeat and that have the least else to explain.
const Verdict& example_of(const FaultGroup& group) {
  return **std::ranges::min_element(clearest_cases(group), {}, [&](const Verdict* verdict) {
    double size = 1;
    for (const int64_t length : verdict->shape) size *= static_cast<double>(length);
    const bool is_saved = verdict->repeat.find(".safetensors") != std::string::npos;
    return std::tuple(!is_saved, verdict->repeat.empty(), verdict->notes.size(), size);
  });
}

// For a group with a symptom.
const std::string& note_of(const FaultGroup& group) {
  return *std::ranges::find(example_of(group).notes, group.symptom, symptom_in);
}

// Such as "tail-scale in 12 cases: the last, partial block gets the wrong scale".
std::string title_of(const FaultGroup& group) {
  Names words;
  if (!group.kind.empty()) words.push_back((group.certain.empty() ? "perhaps " : "") + group.kind);
  if (group.cases.size() > 1) {
    const size_t clear = clearest_cases(group).size();
    words.push_back("in " + counted(clear, "case"));
    if (clear < group.cases.size()) {
      words.back() += fmt::format(", and probably {} more", group.cases.size() - clear);
    }
  }
  if (words.empty()) words.push_back(group.cases.front()->name);
  std::string wrong = "the outputs are wrong, in a way that matches no known fault";
  if (!group.symptom.empty()) wrong = note_of(group);
  if (!group.kind.empty()) wrong = advice_for(group.kind).wrong;
  return fmt::format("{}: {}", fmt::join(words, " "), wrong);
}

// The rows, the files, or else the shapes and probes.
std::string places_of(const Cases& cases) {
  Names rows;
  Names files;
  Names probes;
  std::vector<DimensionRange> ranges;
  for (const Verdict* verdict : cases) {
    if (verdict->row) rows.push_back(fmt::format("{}:{}", verdict->row->file, verdict->row->line));
    files.push_back(verdict->name);
    for (const std::string& probe : verdict->probes) {
      if (!has_name(probes, probe)) probes.push_back(probe);
    }
    add_shape(ranges, *verdict);
  }
  if (rows.size() == cases.size()) return "rows: " + first_few(rows, kMostExamples);
  if (cases.size() <= kMostExamples || ranges.empty()) {
    return "cases: " + first_few(files, kMostExamples);
  }
  return fmt::format("seen at: {}{}{}", ranges_in_words(ranges), probes.empty() ? "" : "; probes ",
                     first_few(probes, kMostExamples));
}

// The example, with only what its group's title leaves to be said.
Verdict trimmed_example(const FaultGroup& group) {
  Verdict example = example_of(group);
  example.worst.resize(std::min(example.worst.size(), kMostExamples));
  if (!group.symptom.empty()) std::erase(example.notes, note_of(group));
  Names others = std::exchange(example.diagnosis, {});
  std::erase_if(others, [&](const std::string& kind) {
    return kind == group.kind || has_name(example.confirmed, kind);
  });
  if (!others.empty()) {
    std::erase_if(example.notes,
                  [](const auto& note) { return note.starts_with(kHypothesisNote); });
    example.notes.push_back(fmt::format("this case also fits {}", fmt::join(others, ", ")));
  }
  for (const Cases* cases : {&group.certain, &group.cases}) {
    for (const Verdict* verdict : *cases) {
      if (example.shrunk.empty()) example.shrunk = verdict->shrunk;
    }
  }
  return example;
}

void add_in_full(Lines& lines, const FaultGroup& group, const Report& report,
                 const std::vector<FailureRule>& rules) {
  lines.add("FAIL {}", title_of(group));
  const std::string_view remedy = advice_for(group.kind).remedy;
  if (!remedy.empty()) lines.add("  {}", remedy);
  const Cases& cases = clearest_cases(group);
  const auto rule = std::ranges::find_if(rules, [&](const FailureRule& one) {
    return std::ranges::all_of(cases, [&](const Verdict* verdict) {
      return std::ranges::count(one.cases, static_cast<size_t>(verdict - report.cases.data())) > 0;
    });
  });
  if (rule != rules.end()) lines.add("  It fails {}.", rule->text);
  if (cases.size() > 1 && (rule == rules.end() || cases.front()->row)) {
    lines.add("  {}", places_of(cases));
  }
  const Verdict example = trimmed_example(group);
  lines.add("  {}: {}", group.cases.size() > 1 ? "example" : "case", headline(example));
  lines.append(details_of(example));
}

// Of the failures that are not known ones. The certain groups come first, and then the largest. A
// case with two faults is in two groups.
std::vector<FaultGroup> group_failures(const Report& report) {
  const Cases failed = with_status(report, Status::fail);
  const Names ranked = ranked_kinds(report, failed);
  std::vector<FaultGroup> groups;
  for (const Verdict* verdict : failed) {
    for (const Cause& cause : causes_of(*verdict, ranked)) {
      auto group = std::ranges::find_if(groups, [&](const FaultGroup& one) {
        return one.kind == cause.kind && one.symptom == cause.symptom;
      });
      if (group == groups.end()) group = groups.insert(group, {cause.kind, cause.symptom});
      group->cases.push_back(verdict);
      if (cause.is_certain) group->certain.push_back(verdict);
    }
  }
  std::ranges::stable_sort(groups, std::greater(), [](const FaultGroup& group) {
    return std::pair(!group.certain.empty(), group.cases.size());
  });
  return groups;
}

}  // namespace

std::string describe_faults(const Report& report) {
  const std::vector<FaultGroup> groups = group_failures(report);
  if (groups.empty()) return "";
  const std::vector<FailureRule> rules = failure_rules(report);
  Lines lines;
  bool has_wrong_values = false;  // among the faults so far
  size_t count = 0;
  Cases unclear;
  Names suspects;
  for (const FaultGroup& group : groups) {
    if (group.certain.empty() && has_wrong_values) {
      unclear.insert(unclear.end(), group.cases.begin(), group.cases.end());
      // Many faults leave zeros, and among many cases one or two fit almost any fault.
      const bool is_suspect = !group.kind.empty() && group.kind != name_of(FaultKind::all_zero) &&
                              group.cases.size() >= kLeastCasesOfASuspect;
      if (is_suspect && suspects.size() < kMostExamples) {
        suspects.push_back(fmt::format("{} of them may be {}, such as {}: {}", group.cases.size(),
                                       group.kind, first_of({&example_of(group)}),
                                       advice_for(group.kind).wrong));
      }
      continue;
    }
    has_wrong_values = has_wrong_values || group.symptom.empty();
    if (++count <= kMostFaultsInFull) {
      add_in_full(lines, group, report, rules);
      lines.add("");
    } else if (count <= kMostFaults) {
      lines.add("FAIL {} (see {})", title_of(group), first_of({&example_of(group)}));
    }
  }
  if (count > kMostFaults) lines.add("... and {}", counted(count - kMostFaults, "further fault"));
  if (!unclear.empty()) {
    lines.add("{} failed too, perhaps for the same reason, such as {}",
              counted(unclear.size(), "other case"), first_of({unclear.front()}));
    for (const std::string& suspect : suspects) lines.add("  {}", suspect);
  }
  return lines.text();
}

}  // namespace fp8check
