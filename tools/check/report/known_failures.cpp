#include "report/known_failures.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "fp8check/error.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "numerics/names.h"
#include "report/paths.h"
#include "units/arch.h"

namespace fp8check {
namespace {

constexpr std::string_view kVersion = "1";

// Only * and ? are special, since the names of tables and kernels hold brackets.
bool matches(std::string_view pattern, std::string_view name) {
  size_t p = 0;
  size_t star = std::string_view::npos;
  for (size_t n = 0, retry = 0; n < name.size();) {
    if (p < pattern.size() && pattern[p] == '*') {
      star = p++;
      retry = n;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == name[n])) {
      ++p;
      ++n;
    } else if (star != std::string_view::npos) {
      p = star + 1;
      n = ++retry;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

Names words_before_comment(const std::string& line) {
  std::istringstream stream(line);
  Names words;
  for (std::string word; stream >> word && word[0] != '#';) words.push_back(word);
  return words;
}

}  // namespace

void KnownFailures::Entry::qualify(const std::string& word) {
  if (word == "flaky") {
    flaky = true;
  } else if (word.starts_with("arch=")) {
    arch = find_arch(shortened(word.substr(5), 80)).name;
  } else if (word.starts_with("path=") && word != "path=") {
    path = word.substr(5);
  } else if (word.starts_with("fault=") && word != "fault=") {
    std::istringstream kinds(word.substr(6));
    for (std::string kind; std::getline(kinds, kind, ',');) faults.push_back(kind);
  } else {
    throw Error(fmt::format(
        "'{}' is none of arch=A, path=NAME, fault=KIND and flaky; a comment starts with #",
        shortened(word, 80)));
  }
}

bool KnownFailures::Entry::names(const Verdict& verdict) const {
  if (!arch.empty() && arch != verdict.arch) return false;
  if (!path.empty()) {
    // A case in which another path failed too is not this entry's.
    const auto is_named = [&](const std::string& name) { return matches(path, name); };
    if (std::ranges::none_of(verdict.paths, is_named, &PathRun::name) ||
        !std::ranges::all_of(failed_paths(verdict), is_named)) {
      return false;
    }
  }
  return matches(pattern, verdict.name) || (verdict.row && !verdict.row->kernel_name.empty() &&
                                            matches(pattern, verdict.row->kernel_name));
}

KnownFailures::KnownFailures(std::string_view text, const std::string& file) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  for (int64_t number = 0; !text.empty();) {
    std::string line(text.substr(0, text.find_first_of("\r\n")));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
    const std::string place = fmt::format("{}:{}", file, ++number);
    const Names words = words_before_comment(line);
    if (words.empty()) continue;
    try {
      if (line.find('\0') != std::string::npos) throw Error("this is no UTF-8 text");
      if (line.starts_with("<<<<<<<") || line.starts_with("=======") ||
          line.starts_with(">>>>>>>")) {
        throw Error("a merge-conflict marker is left here");
      }
      if (words[0] == "version") {
        if (words.size() == 2 && words[1] == kVersion) continue;
        throw Error(fmt::format("this release reads `version {}`: upgrade fp8check", kVersion));
      }
      line.erase(line.find_last_not_of(" \t\r") + 1);
      Entry entry{fmt::format("{}: {}", place, line), words[0]};
      for (size_t i = 1; i < words.size(); ++i) entry.qualify(words[i]);
      entries_.push_back(entry);
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", place, error.what()));
    }
  }
}

// Each separate thing that went wrong must be listed, by any of the entries that name the case.
void KnownFailures::excuse(Verdict& failed) const {
  std::vector<Names> unlisted = failures_of(failed);
  std::ranges::replace(unlisted, Names(), Names{"undiagnosed"});
  Names labels;
  for (const Entry& entry : entries_) {
    if (!entry.names(failed)) continue;
    labels.push_back(entry.label);
    const auto lists = [&](const Names& kinds) {
      return entry.faults.empty() || std::ranges::find_first_of(kinds, entry.faults) != kinds.end();
    };
    if (std::erase_if(unlisted, lists) > 0 && unlisted.empty()) failed.known = entry.label;
  }
  if (labels.empty() || unlisted.empty()) return;
  const std::string note = fmt::format("{} names this case, but does not list fault={}",
                                       labels.front(), fmt::join(unlisted.front(), " or "));
  if (std::ranges::count(failed.notes, note) == 0) failed.notes.push_back(note);
}

bool KnownFailures::expects(Verdict failed) const {
  excuse(failed);
  return !failed.known.empty();
}

void KnownFailures::apply(Report& report, bool whole) const {
  for (Verdict& verdict : report.cases) {
    verdict.known.clear();
    if (verdict.status == Status::fail) excuse(verdict);
  }
  Names unused;
  for (const Entry& entry : entries_) {
    std::vector<Verdict*> passed;
    bool named = false;
    bool may_fail = entry.flaky;
    for (Verdict& verdict : report.cases) {
      if (!entry.names(verdict)) continue;
      named = true;
      may_fail = may_fail || verdict.status == Status::fail || verdict.status == Status::not_run;
      if (verdict.status == Status::pass) passed.push_back(&verdict);
    }
    for (Verdict* verdict : passed) {
      if (!may_fail && (whole || verdict->name == entry.pattern)) verdict->known = entry.label;
    }
    const bool applies =
        entry.arch.empty() || std::ranges::count(report.cases, entry.arch, &Verdict::arch) > 0;
    if (!named && applies && whole) unused.push_back(entry.label);
  }
  if (unused.empty()) return;
  report.warnings.push_back(fmt::format("{} named no case of this run, such as {}",
                                        counted(unused.size(), "known failure"), unused[0]));
}

}  // namespace fp8check
