#include "core/orderings.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/plan.h"
#include "core/supports.h"

namespace fp8check {

std::vector<Ordering> orderings_in(const Names& dimensions, const Supports& supports) {
  const auto axis_of = [&](const std::string& name) -> size_t {
    return std::ranges::find(dimensions, name) - dimensions.begin();
  };
  std::vector<Ordering> orderings;
  for (const auto& [name, range] : supports.dimensions) {
    const Ordering ordering{axis_of(name), axis_of(range.at_most)};
    if (std::max(ordering.lesser, ordering.greater) < dimensions.size())
      orderings.push_back(ordering);
  }
  return orderings;
}

bool keeps_orderings(const Shape& shape, Names dimensions, const Supports& supports) {
  dimensions.erase(dimensions.begin(), dimensions.end() - std::ssize(shape));
  return std::ranges::all_of(orderings_in(dimensions, supports),
                             [&](const Ordering& ordering) { return ordering.holds_for(shape); });
}

Supports with_implied_limits(Supports supports, const Names& dimensions) {
  const std::vector<Ordering> orderings = orderings_in(dimensions, supports);
  for (size_t pass = 0; pass < orderings.size(); ++pass) {  // they may form a chain
    for (const Ordering& ordering : orderings) {
      Range& lesser = supports.dimensions[dimensions[ordering.lesser]];
      Range& greater = supports.dimensions[dimensions[ordering.greater]];
      greater.min = std::max(greater.min, fit_length(1, lesser));
      lesser.max = std::min(lesser.max, fit_length(INT32_MAX, greater));
    }
  }
  return supports;
}

void check_orderings(const Supports& supports, const Names& dimensions) {
  const Supports implied = with_implied_limits(supports, dimensions);
  for (const Ordering& ordering : orderings_in(dimensions, supports)) {
    const std::string& name = dimensions[ordering.lesser];
    const auto refuse = [&](const std::string& why) {
      return Error(fmt::format("supports {}={}: {}", name, limits_of(supports).at(name), why));
    };
    std::string above = name;
    for (size_t step = 0; step < dimensions.size() && !above.empty(); ++step) {
      above = implied.dimensions.at(above).at_most;
      if (above == name) throw refuse(name + " would be its own limit, which it cannot be");
    }
    const Range& range = implied.dimensions.at(name);
    if (fit_length(1, range) < range.min) {
      throw refuse(
          fmt::format("the limits leave {} no length that {} can reach", name, range.at_most));
    }
  }
}

}  // namespace fp8check
