#include "report/paths.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/operation.h"
#include "io/text.h"
#include "report/coverage.h"

namespace fp8check {
namespace {

// The words of a path's name that have the form KEY=VALUE.
std::set<std::string> settings_in(const std::string& name) {
  std::set<std::string> settings;
  for (size_t start = 0; start < name.size();) {
    const size_t end = std::min(name.find_first_of(" ,;()[]{}<>", start), name.size());
    const std::string word = name.substr(start, end - start);
    if (const size_t equals = word.find('='); equals > 0 && equals < word.size() - 1 && end > start)
      settings.insert(word);
    start = end + 1;
  }
  return settings;
}

// The settings of every wrong path that no right one has: alone, or else two together. A setting
// counts only if a right path has another value for it.
Names telling_settings(const std::set<std::string>& wrong, const std::set<std::string>& right) {
  std::set<std::string> common = settings_in(*wrong.begin());
  for (const std::string& name : wrong) {
    const std::set<std::string> own = settings_in(name);
    std::erase_if(common, [&](const std::string& setting) { return !own.contains(setting); });
  }
  std::vector<std::set<std::string>> others;
  std::set<std::string> keys;
  const auto key_of = [](const std::string& setting) {
    return setting.substr(0, setting.find('='));
  };
  for (const std::string& name : right) {
    for (const std::string& setting : others.emplace_back(settings_in(name)))
      keys.insert(key_of(setting));
  }
  std::erase_if(common,
                [&](const std::string& setting) { return !keys.contains(key_of(setting)); });
  const auto tell = [&](const std::string& one, const std::string& other) {
    return std::ranges::none_of(others, [&](const std::set<std::string>& settings) {
      return settings.contains(one) && settings.contains(other);
    });
  };
  std::set<std::string> telling;
  for (const bool alone : {true, false}) {
    for (const std::string& one : common) {
      for (const std::string& other : common) {
        if ((one == other) == alone && tell(one, other)) telling.insert(one);
      }
    }
    if (!telling.empty()) break;
  }
  return {telling.begin(), telling.end()};
}

}  // namespace

std::vector<PathSummary> summarize_paths(const Report& report) {
  std::map<std::string, PathSummary> by_name;
  for (const Verdict& verdict : report.cases) {
    if (verdict.status != Status::pass && verdict.status != Status::fail) continue;
    std::set<std::string> names;
    for (const PathRun& path : verdict.paths) names.insert(path.name);
    const Names failed = failed_paths(verdict);
    for (const std::string& name : names) {
      PathSummary& summary = by_name.try_emplace(name, PathSummary{name}).first->second;
      ++summary.cases;
      summary.failed += std::ranges::count(failed, name) > 0 ? 1 : 0;
      add_shape(summary.dimensions, verdict);
    }
  }
  std::vector<PathSummary> paths;
  for (auto& entry : by_name) paths.push_back(std::move(entry.second));
  std::ranges::stable_sort(paths, std::greater(), [](const PathSummary& path) {
    return std::pair(path.failed, path.cases);
  });
  return paths;
}

std::string totals_of(const std::vector<PathSummary>& paths) {
  const auto failed = std::ssize(paths) - std::ranges::count(paths, 0, &PathSummary::failed);
  return fmt::format("{} {} reached, and {} failed", paths.size(),
                     paths.size() == 1 ? "was" : "were",
                     failed == 0 ? "none" : std::to_string(failed));
}

Names failed_paths(const Verdict& verdict) {
  if (verdict.status != Status::fail || verdict.paths.empty()) return {};
  Names names;
  for (const PathRun& path : verdict.paths) {
    if (path.failed) names.push_back(path.name);
  }
  return names.empty() ? Names{verdict.paths.front().name} : names;
}

std::string told_apart(const std::set<std::string>& wrong, const std::set<std::string>& right) {
  constexpr size_t kMostNamed = 3;
  constexpr size_t kLongestName = 200;
  if (wrong.empty() || right.empty()) return "";
  if (const Names settings = telling_settings(wrong, right); !settings.empty()) {
    return fmt::format("in config {}", fmt::join(settings, " "));
  }
  if (wrong.size() > kMostNamed) return "";
  Names names;
  for (const std::string& name : wrong) names.push_back(shortened(name, kLongestName));
  return fmt::format("on the path {}", fmt::join(names, " or "));
}

const Signature* signature_of(const Verdict& verdict) {
  const auto found = std::ranges::find(all_operations(), verdict.kernel, &Operation::name);
  return found == all_operations().end() ? nullptr : &(*found)->signature();
}

bool has_shape(const Verdict& verdict, const Signature& signature) {
  const size_t least = signature.dimensions.size() - (signature.dimensions[0].is_batch ? 1 : 0);
  return verdict.shape.size() >= least && verdict.shape.size() <= signature.dimensions.size() &&
         std::ranges::min(verdict.shape) > 0;
}

}  // namespace fp8check
