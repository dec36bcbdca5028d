#include "numerics/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "fp8check/error.h"

namespace fp8check {
namespace {

// Swapping two neighbours counts as one edit.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<size_t> above = row;
  for (size_t i = 1; i <= from.size(); ++i) {
    const std::vector<size_t> two_above = std::exchange(above, row);
    row[0] = i;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = above[j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1);
      row[j] = std::min({replace, above[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string hint_for(std::string_view name, const Names& candidates) {
  constexpr size_t kLettersForEachEdit = 4;
  const std::string typed = lower_case(name.substr(0, 80));
  std::string hint;
  size_t least = SIZE_MAX;
  for (const std::string& candidate : candidates) {
    const size_t edits = edit_distance(typed, lower_case(candidate));
    if (edits >= least || edits * kLettersForEachEdit > std::max(typed.size(), candidate.size()))
      continue;
    least = edits;
    hint = fmt::format("; did you mean '{}'?", candidate);
  }
  return hint;
}

size_t find_name(std::string_view what, std::string_view name, const Names& valid,
                 const Aliases& aliases) {
  const auto alias = aliases.find(std::string(name));
  const auto found =
      std::find(valid.begin(), valid.end(), alias == aliases.end() ? name : alias->second);
  if (found != valid.end()) return found - valid.begin();

  const std::string_view shown = name.substr(0, 80);
  if (valid.empty()) throw Error(fmt::format("unknown {} '{}'", what, shown));
  Names candidates = valid;
  for (const auto& entry : aliases) candidates.push_back(entry.first);
  throw Error(fmt::format("unknown {} '{}'{} (valid: {})", what, shown, hint_for(name, candidates),
                          fmt::join(valid, ", ")));
}

}  // namespace fp8check
