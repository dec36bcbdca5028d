#include "run/shape_space.h"

#include <algorithm>
#include <cmath>

namespace fp8check {
namespace {

constexpr int64_t kGreatestAlignment = 128;

// The next length to try between two. A path that is chosen by remainder comes and goes, so this
// keeps to one alignment. If the two differ in it, the first step is to the length beside the
// rounder one that is aligned as the other is, which ends the search if the remainder is all that
// matters. It may return one of the two.
int64_t aligned_between(int64_t low, int64_t high) {
  const int64_t alignment = std::min(alignment_of(low), alignment_of(high));
  if (alignment_of(low) > alignment) return low + alignment;
  if (alignment_of(high) > alignment) return high - alignment;
  const int64_t stride = std::min(2 * alignment, kGreatestAlignment);
  const double product = static_cast<double>(low) * static_cast<double>(high);
  const int64_t middle = high > 4 * low ? std::llround(std::sqrt(product)) : (low + high) / 2;
  return low + stride * std::max<int64_t>((middle - low) / stride, 1);
}

std::vector<size_t> differing_axes(const Shape& from, const Shape& to) {
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] != to[axis]) axes.push_back(axis);
  }
  return axes;
}

}  // namespace

int64_t alignment_of(int64_t length) { return std::min(length & -length, kGreatestAlignment); }

ShapeSpace::ShapeSpace(const Request& request) : plan_(validated(request)) {
  for (const Dimension& dimension : plan_.signature.dimensions) {
    const auto own = table_.covering.ordinary.find(dimension.name);
    const int64_t least = own != table_.covering.ordinary.end()
                              ? own->second.min
                              : std::max<int64_t>(dimension.small / 2, 2);
    ordinary_.push_back(fit_length(least, plan_.supports.dimensions.at(dimension.name)));
  }
}

bool ShapeSpace::is_lead(const std::string& kind) const {
  return std::ranges::count(table_.covering.lead, kind) > 0;
}

std::string ShapeSpace::why_optional(const Shape& shape) const {
  const Probes probes = table_.unlisted_at(shape);
  return probes.empty() ? "" : probes.front().optional;
}

double ShapeSpace::shortfall(const Shape& shape) const {
  double octaves = 0;
  for (int64_t back = 1; back <= std::ssize(shape); ++back) {
    const auto ordinary = static_cast<double>(ordinary_.end()[-back]);
    octaves += std::max(std::log2(ordinary / static_cast<double>(shape.end()[-back])), 0.0);
  }
  return octaves;
}

double ShapeSpace::penalty(const Shape& shape) const {
  constexpr double kOctavesOfCost = 4;  // that one of shortfall is worth
  return std::log2(size_.cost(shape)) + kOctavesOfCost * shortfall(shape);
}

std::optional<Shape> ShapeSpace::with(Shape shape, size_t axis, int64_t length) const {
  shape[axis] = length;
  try {
    if (plan_.fit(shape) == shape) return shape;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): no other length fits this one
  }
  return std::nullopt;
}

std::optional<Shape> ShapeSpace::with_ordinary(const Shape& shape, size_t axis) const {
  // The aligned length keeps a path that needs one, and the odd length any other.
  const int64_t alignment = alignment_of(shape[axis]);
  int64_t length = ordinary_[ordinary_.size() - shape.size() + axis];
  while (alignment_of(length) != alignment) ++length;
  return with(shape, axis, length);
}

std::optional<Shape> ShapeSpace::between(const Shape& from, const Shape& to) const {
  std::vector<size_t> axes = differing_axes(from, to);
  if (axes.size() != 1) {
    // Every length that falls does so before any rises.
    std::ranges::stable_partition(axes, [&](size_t axis) { return to[axis] < from[axis]; });
    const double most = std::max(size_.largest(from), size_.largest(to));
    for (const size_t axis : axes) {
      std::optional<Shape> next = with(from, axis, to[axis]);
      if (next && size_.largest(*next) <= most) return next;
    }
    return std::nullopt;
  }
  const size_t axis = axes.front();
  const auto [low, high] = std::minmax(from[axis], to[axis]);
  // Where no aligned length is left, the first that the kernel takes tells whether `low` is the
  // end.
  constexpr int64_t kMostTries = 4 * kGreatestAlignment;
  for (const int64_t start : {aligned_between(low, high), low + 1}) {
    const int64_t end = start > low ? std::min(high, start + kMostTries) : start;
    for (int64_t length = start; length < end; ++length) {
      if (std::optional<Shape> next = with(from, axis, length)) return next;
    }
  }
  return std::nullopt;
}

std::optional<Shape> ShapeSpace::halfway(const Shape& from, const Shape& to) const {
  const std::vector<size_t> axes = differing_axes(from, to);
  if (axes.size() != 1 || std::abs(from[axes[0]] - to[axes[0]]) < 2) return std::nullopt;
  return with(from, axes[0], (from[axes[0]] + to[axes[0]]) / 2);
}

}  // namespace fp8check
