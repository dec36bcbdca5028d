// How large a case is, from its shape alone.
#pragma once

#include "core/plan.h"

namespace fp8check {

// `standard` has no tensor or intermediate of more elements, but for its exempt shapes.
constexpr double kMostElements = 0x1p24;

class ShapeSize {
 public:
  ShapeSize(const Plan& plan, const Covering& covering);

  // The elements of the largest tensor or intermediate. A shape may lack the batch.
  [[nodiscard]] double largest(const Shape& shape) const;

  // The time to make, run and judge a case, in that of one element. One multiply-add counts as
  // `of_a_product` elements.
  [[nodiscard]] double cost(const Shape& shape, double of_a_product = 0x1p-8) const;

 private:
  // The product of some dimensions' lengths.
  struct Product {
    std::vector<size_t> from_end;  // the place of each in a shape, where the last is 1
    double factor = 1;

    [[nodiscard]] double at(const Shape& shape) const;
  };

  std::vector<Product> tensors_;
  Product work_;
};

}  // namespace fp8check
