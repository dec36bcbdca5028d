// The design is greedy. It takes the costliest pair that no shape holds yet, and varies that pair's
// cheapest shape so that it holds as many other pairs as it can for its cost.
#include "core/covering.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/random_data.h"

namespace fp8check {
namespace {

// A length at or beside a power of two does not meet every class of another dimension. It meets
// both ends of its range, and so every threshold. `at_limit` says that the pair's smallest case is
// as large as any may be, so that it stands for the upper end.
bool needs_case(const LengthClass& one, const LengthClass& other, bool at_limit) {
  using enum LengthClass::Of;
  if (one.axis == other.axis || (one.crosses && other.crosses)) return true;
  if (one.of == size && other.of == size && at_limit) return true;
  const auto is_one_length = [](const LengthClass& of) { return of.of == size || of.of == exact; };
  return (one.is_end && is_one_length(other)) || (other.is_end && is_one_length(one));
}

}  // namespace

CoveringDesign::CoveringDesign(const LengthClasses& classes, const ShapeSize& size)
    : classes_(classes.classes),
      groups_(classes.groups),
      orderings_(classes.orderings),
      size_(size),
      group_of_(classes_.size()),
      worth_(classes_.size(), std::vector<double>(classes_.size())),
      shape_(classes.rank) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const DimensionGroup::Cell& cell : groups_[group].cells) {
      for (const size_t index : cell.classes) group_of_[index] = group;
    }
  }
}

const DimensionGroup::Cell& CoveringDesign::cell_of(const Choice& choice, size_t group) const {
  return groups_[group].cells[choice[group]];
}

// Whether a cell has those of the pair's classes that belong to its group.
bool CoveringDesign::holds(size_t group, size_t cell, const Pair& pair) const {
  const auto has = [&](size_t index) {
    return group_of_[index] != group ||
           std::ranges::count(groups_[group].cells[cell].classes, index) > 0;
  };
  return has(pair.first) && has(pair.second);
}

// Sets shape_ to the least members of these cells that keep the orderings. If there are none, it
// returns the group whose cell is too short.
std::optional<size_t> CoveringDesign::put_least(const Choice& choice) const {
  for (size_t group = 0; group < groups_.size(); ++group) {
    groups_[group].put(cell_of(choice, group).members.front(), shape_);
  }
  for (size_t pass = 0; pass < orderings_.size(); ++pass) {  // they may form a chain
    for (const Ordering& ordering : orderings_) {
      for (size_t group = 0; !ordering.holds_for(shape_); ++group) {
        const std::vector<size_t>& axes = groups_[group].axes;
        if (std::ranges::count(axes, ordering.greater) == 0) continue;
        const size_t place = axes.front() == ordering.greater ? 0 : 1;
        const auto is_short = [&](const auto& one) { return one[place] < shape_[ordering.lesser]; };
        const auto& members = cell_of(choice, group).members;  // sorted by their first length
        const auto found = place == 0 ? std::ranges::partition_point(members, is_short)
                                      : std::ranges::find_if_not(members, is_short);
        if (found == members.end()) return group;
        groups_[group].put(*found, shape_);
      }
    }
  }
  return std::nullopt;
}

// Infinite if no shape has these cells.
double CoveringDesign::largest(const Choice& choice) const {
  return put_least(choice) ? INFINITY : size_.largest(shape_);
}

// All the cells of an octave cost the same, so that the seed chooses among them.
double CoveringDesign::cost(const Choice& choice) const {
  std::ignore = largest(choice);
  for (int64_t& length : shape_) length = static_cast<int64_t>(std::bit_floor<uint64_t>(length));
  return size_.cost(shape_);
}

// None if no shape has both classes.
std::optional<CoveringDesign::Choice> CoveringDesign::smallest(const Pair& pair) const {
  Choice choice(groups_.size());
  const auto finds_cell = [&](size_t group) {
    while (choice[group] < groups_[group].cells.size() && !holds(group, choice[group], pair)) {
      ++choice[group];
    }
    return choice[group] < groups_[group].cells.size();
  };
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (!finds_cell(group)) return std::nullopt;
  }
  while (const std::optional<size_t> too_short = put_least(choice)) {
    ++choice[*too_short];
    if (!finds_cell(*too_short)) return std::nullopt;
  }
  return choice;
}

// Gives each other dimension its least ordinary length, or else the roundest shorter one that fits.
void CoveringDesign::widen(Pair& pair, double limit) const {
  for (size_t group = groups_.size(); group-- > 0;) {  // kernels are strictest about the last ones
    if (group == group_of_[pair.first] || group == group_of_[pair.second]) continue;
    const std::vector<DimensionGroup::Cell>& cells = groups_[group].cells;
    size_t& chosen = pair.start[group];
    size_t best = chosen;
    while (chosen < cells.size() && (!cells[chosen].is_ordinary || put_least(pair.start))) ++chosen;
    if (chosen == cells.size()) {
      chosen = best;
      continue;
    }
    if (largest(pair.start) <= limit) continue;
    const auto roundness = [&](size_t cell) {
      return std::countr_zero<uint32_t>(cells[cell].members.front()[0]);
    };
    while (chosen-- > 0) {
      if (roundness(chosen) > roundness(best) && largest(pair.start) <= limit) best = chosen;
    }
    chosen = best;
  }
}

// Visits the worth of each pair that a shape tests well: all the other dimensions are ordinary.
template <class Visit>
void CoveringDesign::for_each_pair_in(const Choice& choice, const Visit& visit) {
  const auto unusual = [&](size_t group) { return cell_of(choice, group).is_ordinary ? 0 : 1; };
  int all_unusual = 0;
  for (size_t group = 0; group < groups_.size(); ++group) all_unusual += unusual(group);
  for (size_t one = 0; one < groups_.size(); ++one) {
    for (size_t other = one; other < groups_.size(); ++other) {
      if (unusual(one) + (other == one ? 0 : unusual(other)) < all_unusual) continue;
      for (const size_t first : cell_of(choice, one).classes) {
        for (const size_t second : cell_of(choice, other).classes) {
          if (first <= second) visit(worth_[first][second]);
        }
      }
    }
  }
}

CoveringDesign::Choice CoveringDesign::improved(const Pair& pair, double limit, Random& random) {
  const auto merit = [&](const Choice& choice) {
    double worth = 0;
    for_each_pair_in(choice, [&](double one) { worth += one; });
    return worth / cost(choice);
  };
  Choice best = pair.start;
  double best_merit = merit(best);
  for (size_t group = 0; group < groups_.size(); ++group) {
    const bool is_free = group != group_of_[pair.first] && group != group_of_[pair.second];
    Choice tried = best;
    for (const int64_t cell : shuffled(std::ssize(groups_[group].cells), random)) {
      tried[group] = cell;
      if (is_free && !cell_of(tried, group).is_ordinary) continue;
      if (!holds(group, cell, pair) || largest(tried) > limit) continue;
      if (const double its_merit = merit(tried); its_merit >= best_merit) {
        best = tried;
        best_merit = its_merit;
      }
    }
  }
  return best;
}

// Any member of each cell, as long as the shape keeps the limit and the orderings.
Shape CoveringDesign::draw(const Choice& choice, double limit, Random& random) const {
  std::ignore = largest(choice);
  Shape shape = shape_;
  for (const int64_t group : shuffled(std::ssize(groups_), random)) {
    const auto& members = cell_of(choice, group).members;
    Shape drawn = shape;
    const auto holds_for_drawn = [&](const Ordering& one) { return one.holds_for(drawn); };
    for (int64_t count = std::ssize(members); count > 0;) {
      count = random.below(count);
      groups_[group].put(members[count], drawn);
      if (size_.largest(drawn) > limit || !std::ranges::all_of(orderings_, holds_for_drawn))
        continue;
      shape = drawn;
      break;
    }
  }
  return shape;
}

std::vector<Shape> CoveringDesign::cover(std::vector<Pair> pairs, double limit, Random random) {
  for (Pair& pair : pairs) {
    widen(pair, limit);
    worth_[pair.first][pair.second] = cost(pair.start);
  }
  const auto worth_of = [&](const Pair& pair) { return worth_[pair.first][pair.second]; };
  std::ranges::stable_sort(pairs, std::greater(), worth_of);
  std::vector<Shape> shapes;
  for (const Pair& pair : pairs) {
    if (worth_of(pair) == 0) continue;
    const Choice choice = improved(pair, limit, random);
    for_each_pair_in(choice, [](double& worth) { worth = 0; });
    worth_[pair.first][pair.second] = 0;
    shapes.push_back(draw(choice, limit, random));
  }
  std::ranges::stable_sort(shapes, {}, [&](const Shape& shape) { return size_.cost(shape); });
  return shapes;
}

std::vector<Shape> CoveringDesign::for_each_class(double limit, Random random) {
  std::vector<Pair> alone;
  for (size_t index = 0; index < classes_.size(); ++index) {
    Pair pair{index, index, {}};
    const std::optional<Choice> start = smallest(pair);
    if (start && classes_[index].crosses) alone.push_back({index, index, *start});
  }
  return cover(std::move(alone), limit, random);
}

std::vector<Shape> CoveringDesign::for_each_pair(double from, double limit, Random random) {
  std::vector<Pair> pairs;
  for (size_t second = 0; second < classes_.size(); ++second) {
    for (size_t first = 0; first < second; ++first) {
      const std::optional<Choice> start = smallest({first, second, {}});
      if (!start || largest(*start) <= from || largest(*start) > limit) continue;
      if (needs_case(classes_[first], classes_[second], largest(*start) == limit)) {
        pairs.push_back({first, second, *start});
      }
    }
  }
  return cover(std::move(pairs), limit, random);
}

}  // namespace fp8check
