#include "core/length_classes.h"

#include <algorithm>
#include <bit>
#include <map>

namespace fp8check {
namespace {

using Lengths = DimensionGroup::Lengths;

constexpr int kMaximumClass = 64;
constexpr int64_t kLeastTile = 16;

bool is_power_of_two(int64_t length) { return length > 0 && std::has_single_bit<uint64_t>(length); }

// 0 for 1, 1 for nothing, 2 for 2, 3 for 3, 4 for 4, 5 for 5 to 7, 6 for 8, and so on.
int size_class(int64_t length) {
  return 2 * static_cast<int>(std::bit_width<uint64_t>(length) - 1) +
         (is_power_of_two(length) ? 0 : 1);
}

// The lengths of one dimension, and their classes.
struct Span {
  Span(const Plan& plan, const Covering& covering, const Dimension& dimension, size_t its_axis)
      : axis(its_axis) {
    const Range& range = plan.supports.dimensions.at(dimension.name);
    step = range.multiple;
    least = fit_length(1, range);
    most = fit_length(dimension.production, range);
    if (const auto given = covering.ordinary.find(dimension.name);
        given != covering.ordinary.end()) {
      ordinary = given->second;
    }
    // Limits may leave no length that is so long, or so round.
    ordinary.min = std::min(ordinary.min, most / 2);
    bool has_ordinary = false;
    for (int64_t length = least; length <= most && !has_ordinary; length += step) {
      has_ordinary = is_ordinary(length);
    }
    if (!has_ordinary) ordinary = {};
  }

  [[nodiscard]] bool is_ordinary(int64_t length) const {
    return length % ordinary.multiple == 0 && ordinary.min <= length && length <= ordinary.max;
  }

  [[nodiscard]] bool has_length_between(int64_t low, int64_t high) const {
    return std::max(least, (low / step + 1) * step) < std::min(high, most);
  }

  void add_classes(int64_t length, std::vector<LengthClass>& classes) const {
    using enum LengthClass::Of;
    const bool is_flanked = is_power_of_two(length) && has_length_between(length / 2, length) &&
                            has_length_between(length, 2 * length);
    classes.push_back({axis, size, length == most ? kMaximumClass : size_class(length), !is_flanked,
                       length == least || length == most});

    const bool is_long = length >= ordinary.min;
    const int zeros = std::min(std::countr_zero<uint64_t>(length), 9);
    const bool has_longer = length + (int64_t{2} << zeros) <= most;
    classes.push_back({axis, remainder, zeros, is_long || !has_longer});

    if (length > most - most / 16) classes.push_back({axis, near_maximum, 0, false});

    for (const int side : {0, -1, 1}) {
      const int64_t power = length - side * step;
      if (!is_power_of_two(power)) continue;
      classes.push_back({axis, edge, side, is_long && power >= kLeastTile});
      if (side != 0 && power >= kLeastTile)
        classes.push_back({axis, exact, static_cast<int>(length), false});
      break;
    }
  }

  size_t axis;
  int64_t step, least, most;
  Range ordinary;
};

// Sorts a group's lengths into cells.
class CellSorter {
 public:
  CellSorter(std::vector<LengthClass>& all, std::vector<Span> spans, bool divides)
      : all_(all), spans_(std::move(spans)), divides_(divides) {
    for (const Span& span : spans_) group_.axes.push_back(span.axis);
  }

  void add(const Lengths& lengths) {
    auto& [classes, is_ordinary] = key_;
    classes.clear();
    is_ordinary = true;
    for (size_t i = 0; i < spans_.size(); ++i) {
      spans_[i].add_classes(lengths[i], classes);
      is_ordinary = is_ordinary && spans_[i].is_ordinary(lengths[i]);
    }
    if (divides_) {
      classes.push_back(
          {spans_[0].axis, LengthClass::Of::ratio, size_class(lengths[0] / lengths[1]), true});
    }
    const auto [cell, is_new] = cells_.try_emplace(key_, group_.cells.size());
    if (is_new) group_.cells.push_back({indices_of(classes), is_ordinary, {}});
    group_.cells[cell->second].members.push_back(lengths);
  }

  DimensionGroup finish() { return std::move(group_); }

 private:
  std::vector<size_t> indices_of(const std::vector<LengthClass>& classes) {
    std::vector<size_t> indices;
    for (const LengthClass& one : classes) {
      indices.push_back(std::ranges::find(all_, one) - all_.begin());
      if (indices.back() == all_.size()) all_.push_back(one);
    }
    return indices;
  }

  std::vector<LengthClass>& all_;
  std::vector<Span> spans_;
  bool divides_;
  DimensionGroup group_;
  std::pair<std::vector<LengthClass>, bool> key_;
  std::map<decltype(key_), size_t> cells_;
};

}  // namespace

LengthClasses::LengthClasses(const Plan& plan, const Covering& covering) {
  const std::span<const Dimension> dimensions = covering.dimensions_in(plan.signature);
  rank = dimensions.size();
  orderings = orderings_in(names_in(dimensions), plan.supports);
  const auto span_of = [&](const std::string& name) {
    const auto found = std::ranges::find(dimensions, name, &Dimension::name);
    return Span(plan, covering, *found, found - dimensions.begin());
  };
  const auto partner_of = [](const Dimension& one) { return one.multiple_of + one.at_most; };
  for (const Dimension& dimension : dimensions) {
    if (std::ranges::count(dimensions, dimension.name, partner_of) > 0) continue;
    const bool divides = !dimension.multiple_of.empty();
    std::vector<Span> spans{span_of(dimension.name)};
    if (!partner_of(dimension).empty()) spans.push_back(span_of(partner_of(dimension)));
    // A limit may order the two as well, as Hq=1..Hkv does.
    const auto takes_ordering = [&](const Span& lesser, const Span& greater) {
      return std::erase_if(orderings, [&](const Ordering& one) {
               return one.lesser == lesser.axis && one.greater == greater.axis;
             }) > 0;
    };
    const bool at_most = takes_ordering(spans.front(), spans.back()) || !divides;
    const bool at_least = takes_ordering(spans.back(), spans.front());
    CellSorter sorter(classes, spans, divides);
    for (int64_t length = spans[0].least; length <= spans[0].most; length += spans[0].step) {
      const auto first = static_cast<int32_t>(length);
      if (spans.size() == 1) sorter.add({first, 1});
      const Span& partner = spans.back();
      for (int64_t other = partner.least; spans.size() > 1 && other <= partner.most;
           other += partner.step) {
        if (divides && length % other != 0) continue;
        if ((at_most && length > other) || (at_least && length < other)) continue;
        sorter.add({first, static_cast<int32_t>(other)});
      }
    }
    groups.push_back(sorter.finish());
  }
}

std::vector<size_t> LengthClasses::classes_of(Shape shape) const {
  shape.insert(shape.begin(), 1);
  shape.erase(shape.begin(), shape.end() - static_cast<ptrdiff_t>(rank));
  std::vector<size_t> found;
  for (const DimensionGroup& group : groups) {
    Lengths lengths{1, 1};
    for (size_t i = 0; i < group.axes.size(); ++i) {
      lengths[i] = static_cast<int32_t>(shape[group.axes[i]]);
    }
    for (const DimensionGroup::Cell& cell : group.cells) {
      if (!std::ranges::binary_search(cell.members, lengths)) continue;
      found.insert(found.end(), cell.classes.begin(), cell.classes.end());
    }
  }
  return found;
}

}  // namespace fp8check
