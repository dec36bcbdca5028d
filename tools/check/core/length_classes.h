// The classes of each dimension's lengths. Kernels choose their code by size and by alignment, so
// lengths with the same classes are likely to take the same path.
#pragma once

#include <array>
#include <vector>

#include "core/orderings.h"
#include "core/plan.h"

namespace fp8check {

struct LengthClass {
  enum class Of : uint8_t {
    size,          // a power of two, the lengths between two, or the dimension's maximum
    remainder,     // the greatest power of two that divides the length, up to 512
    edge,          // a power of two, or the length just under or just over one
    exact,         // one such length, from 15 up
    near_maximum,  // the last sixteenth of the range, since the last octave is half of it
    ratio          // the size of this dimension over the one that divides it, as Hq over Hkv
  };
  size_t axis;
  Of of;
  int value;
  // Whether it is paired with the classes of other dimensions, and not only with those of its own.
  // A power of two is not if there are lengths on both sides, since one of those shares its path
  // whether a kernel tests M < 16 or M <= 16. Nor is the remainder of a length under one tile.
  bool crosses;
  bool is_end = false;  // of its dimension's range

  auto operator<=>(const LengthClass&) const = default;
};

// One dimension, or two that a rule of the signature ties together, such as Hq and Hkv.
struct DimensionGroup {
  using Lengths = std::array<int32_t, 2>;  // in the order of `axes`

  // The lengths that have the same classes.
  struct Cell {
    std::vector<size_t> classes;   // indices in LengthClasses::classes
    bool is_ordinary;              // as Covering::ordinary has it
    std::vector<Lengths> members;  // the least first
  };

  std::vector<size_t> axes;
  std::vector<Cell> cells;  // by their least members

  void put(const Lengths& lengths, Shape& shape) const {
    for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = lengths[i];
  }
};

// Every length that the kernel supports, up to what production uses.
struct LengthClasses {
  LengthClasses(const Plan& plan, const Covering& covering);

  // None for a length past production's. The shape may lack the batch.
  [[nodiscard]] std::vector<size_t> classes_of(Shape shape) const;

  size_t rank;  // of the shapes
  std::vector<LengthClass> classes;
  std::vector<DimensionGroup> groups;
  std::vector<Ordering> orderings;  // between two groups; the cells of one keep its own
};

}  // namespace fp8check
