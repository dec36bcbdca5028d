// Dot products that a matrix unit has computed.
#pragma once

#include <span>
#include <vector>

#include "fp8check/case.h"
#include "units/parametric_unit.h"

namespace fp8check {

// One of them, as the scalar model takes it. Its products of zero are left out.
struct Dot {
  std::vector<Product> products;
  int64_t k;
  uint32_t c, out;

  [[nodiscard]] bool fits(const ParametricUnit& unit) const;
};

// Rows of a case of `mma` that has a complete contract and an f32 output, and outlives them.
struct Band {
  const Case* from;
  int64_t row, rows;
};

std::vector<Band> bands_of(const Case& mma);

// The dot products of some bands, by number.
class Observations {
 public:
  explicit Observations(std::vector<Band> bands);

  struct Observation {
    const Case* from;
    int64_t position;  // in its `out`
    int products;      // at most this many are not zero
    uint32_t c, out;
    uint64_t hash;  // of its inputs
  };

  [[nodiscard]] std::span<const Observation> elements() const { return elements_; }
  [[nodiscard]] Dot dot(size_t index) const;

  // What the unit gives for each element.
  [[nodiscard]] std::vector<uint32_t> replay(const Unit& unit) const;

  // The elements at which that is not 0 ULP from what was observed.
  [[nodiscard]] std::vector<size_t> misses(const Unit& unit) const;

  // The `count` of these that have the fewest products.
  [[nodiscard]] std::vector<size_t> simplest(std::vector<size_t> indices, size_t count) const;

 private:
  std::vector<Band> bands_;
  std::vector<size_t> starts_;  // of each band's elements
  std::vector<Observation> elements_;
};

}  // namespace fp8check
