// A covering design: a few hundred shapes that hold every pair of classes of lengths, so that a
// fault which depends on one or two dimensions is reached wherever it lies. See
// docs/cases.md#shapes.
#pragma once

#include "core/length_classes.h"
#include "core/shape_size.h"

namespace fp8check {

class CoveringDesign {
 public:
  // Both must outlive the design.
  CoveringDesign(const LengthClasses& classes, const ShapeSize& size);

  // Shapes that hold each class which crosses, from the smallest up. The other dimensions are as
  // near to ordinary as they can be with no tensor past `limit`.
  std::vector<Shape> for_each_class(double limit, Random random);

  // The same for each pair of classes whose smallest case is over `from` and within `limit`.
  std::vector<Shape> for_each_pair(double from, double limit, Random random);

 private:
  using Choice = std::vector<size_t>;  // a cell of each group

  // One class twice stands for that class alone.
  struct Pair {
    size_t first, second;
    Choice start;  // the cheapest shape for it
  };

  [[nodiscard]] const DimensionGroup::Cell& cell_of(const Choice& choice, size_t group) const;
  [[nodiscard]] bool holds(size_t group, size_t cell, const Pair& pair) const;
  std::optional<size_t> put_least(const Choice& choice) const;
  [[nodiscard]] double largest(const Choice& choice) const;
  [[nodiscard]] double cost(const Choice& choice) const;
  [[nodiscard]] std::optional<Choice> smallest(const Pair& pair) const;
  void widen(Pair& pair, double limit) const;
  template <class Visit>
  void for_each_pair_in(const Choice& choice, const Visit& visit);
  [[nodiscard]] Choice improved(const Pair& pair, double limit, Random& random);
  [[nodiscard]] Shape draw(const Choice& choice, double limit, Random& random) const;
  std::vector<Shape> cover(std::vector<Pair> pairs, double limit, Random random);

  const std::vector<LengthClass>& classes_;
  const std::vector<DimensionGroup>& groups_;
  const std::vector<Ordering>& orderings_;
  const ShapeSize& size_;
  std::vector<size_t> group_of_;  // each class
  // For each two classes: what a case of their own would cost, or 0 once they need none.
  std::vector<std::vector<double>> worth_;
  mutable Shape shape_;  // spares largest() and cost() an allocation
};

}  // namespace fp8check
