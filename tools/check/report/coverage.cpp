#include "report/coverage.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "core/contract.h"
#include "core/supports.h"
#include "io/text.h"
#include "report/paths.h"

namespace fp8check {
namespace {

constexpr size_t kMostValues = 3;  // of one key, in words

void add_range(std::vector<DimensionRange>& ranges, const DimensionRange& range) {
  const auto known = std::ranges::find(ranges, range.name, &DimensionRange::name);
  if (known == ranges.end()) return ranges.push_back(range);
  *known = {range.name, std::min(known->min, range.min), std::max(known->max, range.max)};
}

void add_contract(Coverage& scope, const Verdict& verdict,
                  const std::shared_ptr<const Profile>& profile) {
  Case blank{"", verdict.kernel, verdict.arch, {}, {}, {}};
  blank.profile = profile;
  const Keys usual = with_complete_contract(blank).keys;
  for (const auto& [key, value] : verdict.contract) {
    scope.contract[key].insert(value);
    if (!usual.contains(key) || usual.at(key) != value) scope.declared.insert(key);
  }
}

std::vector<Verdict> refused_probes(const std::vector<Verdict>& cases) {
  std::map<std::string, Keys> reasons;  // by kernel and kind
  for (const Verdict& verdict : cases) {
    if (verdict.row && verdict.status == Status::skipped) continue;  // its table answers for it
    for (const Refused& refused : verdict.refused) {
      if (!refused.optional) reasons[verdict.kernel].try_emplace(refused.what, refused.reason);
    }
  }
  for (const Verdict& verdict : cases) {
    // A shape so small that zeros would pass makes up for no refusal.
    if (!verdict.row && verdict.status == Status::skipped) continue;
    for (const std::string& kind : verdict.probes) reasons[verdict.kernel].erase(kind);
  }
  std::vector<Verdict> gaps;
  for (const auto& [kernel, by_kind] : reasons) {
    if (by_kind.empty()) continue;
    Names kinds;
    for (const auto& entry : by_kind) kinds.push_back(entry.first);
    gaps.push_back(not_run(
        kernel + "-refused-probes",
        fmt::format("the kernel refused every case of {0} ({1}). If it takes only some shapes, "
                    "state them, as in --supports K=128 or supports={{\"K\": 128}}. To go without "
                    "a probe, say --supports {2}=false or supports={{\"{2}\": False}}",
                    fmt::join(kinds, ", "), by_kind.begin()->second, kinds.front())));
  }
  return gaps;
}

std::vector<Verdict> unjudged_tables(const std::vector<Verdict>& cases) {
  Keys reasons;  // by file
  for (const Verdict& verdict : cases) {
    if (verdict.row && !verdict.row->for_another_gpu && verdict.status == Status::skipped) {
      reasons.try_emplace(verdict.row->file, fmt::to_string(fmt::join(verdict.notes, "; ")));
    }
  }
  for (const Verdict& verdict : cases) {
    if (verdict.row && verdict.status != Status::skipped) reasons.erase(verdict.row->file);
  }
  std::vector<Verdict> gaps;
  for (const auto& [file, reason] : reasons) {
    gaps.push_back(not_run(
        file, fmt::format("no row of this table was judged ({}). Leave it out of the sweep, or "
                          "state what its rows are with --kernel, --set or --supports",
                          reason)));
  }
  return gaps;
}

// Within a run, another row takes over from one that is skipped or crashes. It may have been in
// another shard, though.
std::vector<Verdict> unprobed_rows(const std::vector<Verdict>& cases) {
  Keys passed;  // a row of each group
  for (const Verdict& verdict : cases) {
    if (verdict.status == Status::pass && verdict.row && !verdict.row->group.empty()) {
      passed.try_emplace(verdict.row->group, verdict.name);
    }
  }
  for (const Verdict& verdict : cases) {
    if (verdict.row && verdict.row->all_probes) passed.erase(verdict.row->group);
  }
  std::vector<Verdict> gaps;
  for (const auto& [group, name] : passed) {
    gaps.push_back(not_run(name + "-other-probes",
                           "this row's kernel met only the probes positions and realistic, since "
                           "the row that was to get the others was skipped or crashed. State the "
                           "kernel's shapes with --supports, or sweep with --level thorough"));
  }
  return gaps;
}

std::string joined(const Names& parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

std::string extent_of(const Coverage& scope) {
  Names limits;
  Names waived;
  for (const auto& [name, limit] : scope.supports) {
    if (is_waiver(name, limit)) {
      waived.push_back(name);
    } else {
      limits.push_back(fmt::format("{}={}", name, limit));
    }
  }
  Names parts;
  if (!scope.level.empty()) parts.push_back("level " + scope.level);
  if (!scope.dimensions.empty()) parts.push_back(ranges_in_words(scope.dimensions));
  if (!limits.empty()) parts.push_back("supports " + joined(limits, " "));
  if (!waived.empty()) parts.push_back("probes waived and not run: " + joined(waived, ", "));
  if (scope.chosen_cases && !scope.level.empty())
    parts.emplace_back("only the cases that were named");
  return joined(parts, "; ");
}

// The dtypes, and the keys that are not at their defaults; the JSON report has every key. To fit
// `width`, it first leaves out default dtypes.
std::string contract_of(const Coverage& scope, size_t width = SIZE_MAX) {
  Names keys;
  for (const auto& entry : scope.contract) {
    if (entry.first.ends_with("_dtype") || scope.declared.contains(entry.first)) {
      keys.push_back(entry.first);
    }
  }
  if (keys.empty()) return scope.contract.empty() ? "" : "the defaults";
  for (size_t hidden = 0;;) {
    Names settings;
    for (const std::string& key : keys) {
      const std::set<std::string>& values = scope.contract.at(key);
      settings.push_back(values.size() > kMostValues
                             ? fmt::format("{}=({} values)", key, values.size())
                             : fmt::format("{}={}", key, fmt::join(values, "|")));
    }
    std::string text =
        joined(settings, " ") + (hidden > 0 ? fmt::format(", and {} more in --verbose", hidden)
                                            : ", and otherwise the defaults");
    if (text.size() <= width || keys.size() == 1) return text;
    const auto usual = std::find_if(keys.rbegin(), keys.rend(), [&](const std::string& key) {
      return !scope.declared.contains(key);
    });
    hidden += usual == keys.rend() ? 1 : 0;
    keys.erase(usual == keys.rend() ? keys.end() - 1 : usual.base() - 1);
  }
}

std::string refusals_of(const Report& report, bool strides) {
  const auto [counts, reason] = refusals_in(report, strides);
  return counts.empty() ? "" : joined(counts, ", ") + ": " + reason;
}

// A planned case's name holds its shape, as "blockscale-codes-a-6x576x7168-2" does.
std::string left_out_of(const Coverage& scope) {
  constexpr size_t kMostShapes = 3;
  if (scope.left_out.empty()) return "";
  std::set<std::pair<double, std::string>> shapes;
  for (const std::string& name : scope.left_out) {
    const size_t start = name.rfind('-', name.rfind('x')) + 1;
    const std::string shape = name.substr(start, name.find('-', start) - start);
    double size = 1;
    for (size_t at = 0; at < shape.size(); at = std::min(shape.find('x', at), shape.size()) + 1) {
      size *= static_cast<double>(std::strtoll(shape.c_str() + at, nullptr, 10));
    }
    shapes.emplace(size, shape);
  }
  Names least;
  for (const auto& entry : shapes) {
    if (least.size() < kMostShapes) least.push_back(entry.second);
  }
  return fmt::format(
      "{} too large for this run, from {} up. A GPU with enough host memory runs them all, and one "
      "runs anywhere with --case "
      "{}",
      counted(scope.left_out.size(), "planned case"), joined(least, ", "), scope.left_out.front());
}

std::string follow_up_in_words(const FollowUp& used) {
  Names left;
  for (const auto& [heading, items] : used.left) {
    left.push_back(fmt::format("{} ({})", heading, items.size()));
  }
  return fmt::format(
      "{} of at most {}, with {:.2g} of at most {:.2g} elements; {}", counted(used.cases, "case"),
      used.most_cases, static_cast<double>(used.elements), static_cast<double>(used.most_elements),
      left.empty() ? "nothing was left" : "left: " + joined(left, ", ") + "; --json lists them");
}

std::string percent(double fraction) {
  const double value = 100 * fraction;
  return value >= 10 ? fmt::format("{:.0f}%", value) : fmt::format("{:.2g}%", value);
}

// In percent, and empty where nothing is known.
struct Margins {
  std::string used{}, least_gain{}, most_gain{};
};

Margins margins_in(const std::vector<const Verdict*>& passed) {
  double used = 0;
  std::vector<double> gains;
  for (const Verdict* verdict : passed) {
    used = std::max(used, verdict->limit_used);
    if (verdict->passing_gain) gains.push_back(*verdict->passing_gain);
  }
  if (gains.empty()) return {used > 0 ? percent(used) : ""};
  const auto [least, most] = std::ranges::minmax(gains);
  return {percent(used), percent(least), percent(most)};
}

}  // namespace

void measure_scope(Report& report, const std::shared_ptr<const Profile>& profile) {
  const Verdict* last = nullptr;
  for (const Verdict& verdict : report.cases) {
    const bool was_judged = verdict.status == Status::pass || verdict.status == Status::fail;
    if (!was_judged || verdict.contract.empty()) continue;
    if (last == nullptr || std::tie(last->kernel, last->arch, last->contract) !=
                               std::tie(verdict.kernel, verdict.arch, verdict.contract)) {
      add_contract(report.scope, verdict, profile);
    }
    last = &verdict;
    add_shape(report.scope.dimensions, verdict);
  }
}

void add_shape(std::vector<DimensionRange>& ranges, const Verdict& verdict) {
  const Signature* signature = signature_of(verdict);
  if (signature == nullptr) return;
  const std::vector<Dimension>& all = signature->dimensions;
  // A shape may lack the first dimensions, such as a batch.
  for (size_t back = std::min(all.size(), verdict.shape.size()); back > 0; --back) {
    const int64_t length = verdict.shape[verdict.shape.size() - back];
    add_range(ranges, {all[all.size() - back].name, length, length});
  }
}

std::string ranges_in_words(const std::vector<DimensionRange>& ranges) {
  Names parts;
  for (const auto& [name, min, max] : ranges) {
    parts.push_back(min == max ? fmt::format("{} {}", name, min)
                               : fmt::format("{} {}-{}", name, min, max));
  }
  return joined(parts, ", ");
}

void add_scope(Coverage& scope, const Coverage& other) {
  const auto add_text = [](std::string& texts, const std::string& text) {
    if (texts.find(text) == std::string::npos) texts += (texts.empty() ? "" : " and ") + text;
  };
  add_text(scope.level, other.level);
  for (const auto& [name, limit] : other.supports) add_text(scope.supports[name], limit);
  for (const auto& [key, values] : other.contract) {
    scope.contract[key].insert(values.begin(), values.end());
  }
  scope.declared.insert(other.declared.begin(), other.declared.end());
  for (const DimensionRange& range : other.dimensions) add_range(scope.dimensions, range);
  for (const std::string& name : other.left_out) {
    if (std::ranges::count(scope.left_out, name) == 0) scope.left_out.push_back(name);
  }
  std::ranges::copy(other.follow_ups, std::back_inserter(scope.follow_ups));
}

bool Report::is_whole() const {
  return !shard && !scope.chosen_cases &&
         std::ranges::count(cases, kUnfinished, &Verdict::name) == 0;
}

void add_gaps(Report& report) {
  if (!report.is_whole()) return;
  for (const auto& gaps :
       {refused_probes(report.cases), unjudged_tables(report.cases), unprobed_rows(report.cases)}) {
    for (const Verdict& gap : gaps) {
      // A report that is merged has its gaps already.
      if (std::ranges::count(report.cases, gap.name, &Verdict::name) > 0) continue;
      report.cases.push_back(gap);
    }
  }
}

Verdict not_run(const std::string& name, const std::string& why) {
  Verdict verdict;
  verdict.name = name;
  verdict.notes = {why};
  return verdict;
}

std::map<std::string, size_t> count_refusals(const Report& report) {
  std::map<std::string, size_t> counts;
  for (const Verdict& verdict : report.cases) {
    for (const Refused& refused : verdict.refused) ++counts[refused.what];
  }
  return counts;
}

Refusals refusals_in(const Report& report, bool strides) {
  const auto is_wanted = [&](const std::string& what) { return (what == "strided") == strides; };
  Refusals refusals;
  for (const auto& [what, count] : count_refusals(report)) {
    if (!is_wanted(what)) continue;
    refusals.counts.push_back(
        fmt::format("{} in {}", strides ? "gaps between rows" : what, counted(count, "case")));
  }
  for (const Verdict& verdict : report.cases) {
    const auto first = std::ranges::find_if(verdict.refused, is_wanted, &Refused::what);
    if (first != verdict.refused.end() && refusals.reason.empty()) refusals.reason = first->reason;
  }
  return refusals;
}

std::vector<std::string> brief_scope(const Report& report, size_t width) {
  Names lines;
  if (const std::string extent = extent_of(report.scope); !extent.empty()) {
    lines.push_back("scope: " + extent);
    if (report.seed) lines.back() += fmt::format("; seed {}", *report.seed);
  }
  if (report.scope.contract.empty()) return lines;
  const std::string label = "contract: ";
  lines.push_back(label + contract_of(report.scope, width - label.size()));
  return lines;
}

std::vector<std::pair<std::string, std::string>> scope_lines(const Report& report) {
  std::vector<std::pair<std::string, std::string>> lines{
      {"scope", extent_of(report.scope)},
      {"contract", contract_of(report.scope)},
      {"refused strides", refusals_of(report, true)},
      {"refused probes", refusals_of(report, false)},
      {"left out", left_out_of(report.scope)}};
  for (const FollowUp& used : report.scope.follow_ups) {
    lines.emplace_back("follow-up on " + used.what, follow_up_in_words(used));
  }
  std::erase_if(lines, [](const auto& line) { return line.second.empty(); });
  return lines;
}

std::string margin_of(const std::vector<const Verdict*>& passed) {
  const auto [used, least, most] = margins_in(passed);
  std::string text = "every element is within its error bound";
  if (!used.empty()) text += " (the worst uses " + used + " of it)";
  if (most.empty()) return text;
  return fmt::format("{}; outputs up to {} too large might have passed{}", text, most,
                     least == most ? "" : " the loosest case, and " + least + " the tightest");
}

std::string brief_margin_of(const std::vector<const Verdict*>& passed) {
  const auto [used, least, most] = margins_in(passed);
  if (used.empty()) return "";
  if (most.empty()) return fmt::format(" (the worst uses {})", used);
  return fmt::format(" (the worst uses {}; outputs over {} too large would fail)", used, least);
}

}  // namespace fp8check
