// Fitting a unit to some of the dot products that it computed, and confirming it on the others.
// A block scale is folded into each product. That also models hardware that scales the groups'
// sums, if no group crosses a block.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "numerics/names.h"
#include "units/parametric_unit.h"

namespace fp8check {

// A dot product, as the scalar model takes it. Its products of zero are left out.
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

// How many products the search may multiply. It is a count rather than a time, so that the same
// files give the same profile on every machine.
constexpr int64_t kFullEffort = 600'000'000;

struct UnitFit {
  ParametricUnit unit;  // the nearest that was found
  int64_t observed = 0;
  int64_t confirmed_on = 0;  // distinct dot products that played no part in the fit

  // Why it does not count. Empty if it does.
  std::string objection;

  int64_t missed = 0;        // of all that were observed
  int64_t other_bits = 0;    // not missed, but with another sign of zero or another NaN
  Names examples;            // the simplest misses
  double largest_ulps = 0;   // from the fit
  double largest_error = 0;  // from the exact sum, as a part of the largest term
};

// The cases are of `mma` on one unit, with complete contracts and f32 outputs.
UnitFit fit(std::span<const Case> cases, int64_t effort = kFullEffort);

// Whether the unit gives every bit of their outputs.
bool replays(const Unit& unit, std::span<const Case> cases);

// The plainest member of the family that gives the value of every observation, or else the nearest
// that was found. It starts from an exact sum, and knows nothing of any GPU. The signs
// of zeros and the bits of NaNs play no part.
ParametricUnit search(const Observations& seen, int64_t effort);

}  // namespace fp8check
