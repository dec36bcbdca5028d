#include "report/scope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/supports.h"
#include "io/text.h"
#include "numerics/names.h"

namespace fp8check {
namespace {

constexpr size_t kMostValues = 3;

std::string joined(const Names& parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

std::string extent_of(const Coverage& scope) {
  Names ranges;
  for (const auto& [name, min, max] : scope.dimensions) {
    ranges.push_back(min == max ? fmt::format("{} {}", name, min)
                                : fmt::format("{} {}-{}", name, min, max));
  }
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
  if (!ranges.empty()) parts.push_back(joined(ranges, ", "));
  if (!limits.empty()) parts.push_back("supports " + joined(limits, " "));
  if (!waived.empty()) parts.push_back("probes waived and not run: " + joined(waived, ", "));
  if (scope.chosen_cases && !scope.level.empty())
    parts.emplace_back("only the cases that were named");
  return joined(parts, "; ");
}

// The JSON report has every key.
std::string contract_of(const Coverage& scope) {
  Names keys;
  for (const auto& [key, values] : scope.contract) {
    if (!key.ends_with("_dtype") && !scope.declared.contains(key)) continue;
    keys.push_back(values.size() > kMostValues ? fmt::format("{}=({} values)", key, values.size())
                                               : fmt::format("{}={}", key, fmt::join(values, "|")));
  }
  if (keys.empty()) return scope.contract.empty() ? "" : "the defaults";
  return joined(keys, " ") + ", and otherwise the defaults";
}

// Gaps between rows, or else probes, with the first reason that the kernel gave.
std::string refusals_of(const Report& report, bool strides) {
  const auto is_wanted = [&](const std::string& what) { return (what == "strided") == strides; };
  Names counts;
  for (const auto& [what, count] : count_refusals(report)) {
    if (!is_wanted(what)) continue;
    counts.push_back(
        fmt::format("{} in {}", strides ? "gaps between rows" : what, counted(count, "case")));
  }
  for (const Verdict& verdict : report.cases) {
    const auto first = std::ranges::find_if(verdict.refused, is_wanted, &Refused::what);
    if (first != verdict.refused.end()) return joined(counts, ", ") + ": " + first->reason;
  }
  return "";
}

std::string percent(double fraction) {
  const double value = 100 * fraction;
  return value >= 10 ? fmt::format("{:.0f}%", value) : fmt::format("{:.2g}%", value);
}

}  // namespace

std::map<std::string, size_t> count_refusals(const Report& report) {
  std::map<std::string, size_t> counts;
  for (const Verdict& verdict : report.cases) {
    for (const Refused& refused : verdict.refused) ++counts[refused.what];
  }
  return counts;
}

std::vector<std::pair<std::string, std::string>> scope_lines(const Report& report) {
  std::vector<std::pair<std::string, std::string>> lines{
      {"scope", extent_of(report.scope)},
      {"contract", contract_of(report.scope)},
      {"refused strides", refusals_of(report, true)},
      {"refused probes", refusals_of(report, false)}};
  std::erase_if(lines, [](const auto& line) { return line.second.empty(); });
  return lines;
}

std::string margin_of(const std::vector<const Verdict*>& passed) {
  double used = 0;
  std::vector<double> gains;
  for (const Verdict* verdict : passed) {
    used = std::max(used, verdict->limit_used);
    if (verdict->passing_gain) gains.push_back(*verdict->passing_gain);
  }
  std::string text = "every element is within its error bound";
  if (used > 0 || !gains.empty()) text += " (the worst uses " + percent(used) + " of it)";
  if (gains.empty()) return text;
  const auto [least, most] = std::ranges::minmax(gains);
  return fmt::format("{}; outputs up to {} too large might have passed{}", text, percent(most),
                     percent(least) == percent(most)
                         ? ""
                         : " the loosest case, and " + percent(least) + " the tightest");
}

}  // namespace fp8check
