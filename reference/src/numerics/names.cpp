#include "numerics/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "fp8check/error.h"

namespace fp8check {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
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
  const std::string typed = lower_case(shown);
  const auto nearest =
      std::min_element(candidates.begin(), candidates.end(), [&](const auto& x, const auto& y) {
        return edit_distance(typed, lower_case(x)) < edit_distance(typed, lower_case(y));
      });
  throw Error(fmt::format("unknown {} '{}'; did you mean '{}'? (valid: {})", what, shown, *nearest,
                          fmt::join(valid, ", ")));
}

}  // namespace fp8check
