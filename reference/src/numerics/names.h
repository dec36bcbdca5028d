// Looking up what a user typed.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace fp8check {

using Names = std::vector<std::string>;
using Aliases = std::map<std::string, std::string>;

std::string lower_case(std::string_view text);

// "; did you mean 'NEAREST'?", or nothing if no candidate is within one edit in four letters.
std::string hint_for(std::string_view name, const Names& candidates);

// The position of `name` in `valid`. Throws an Error that gives the valid names, and any hint.
size_t find_name(std::string_view what, std::string_view name, const Names& valid,
                 const Aliases& aliases = {});

template <class Table>
Names names_in(const Table& table) {
  Names names;
  names.reserve(table.size());
  for (const auto& row : table) names.emplace_back(row.name);
  return names;
}

}  // namespace fp8check
