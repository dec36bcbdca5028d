// The parameters of a ParametricUnit as a table, which the profile's format and the search both
// read, and the units that lie next to one.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "numerics/names.h"
#include "units/unit.h"

namespace fp8check {

struct Parameter {
  std::string name;
  std::vector<int> values;  // all that it may take
  Names words;              // how a profile writes the first few; the rest are numbers
  std::function<int(const ParametricUnit&)> get;
  std::function<void(ParametricUnit&, int)> set;
  bool matters = true;  // false if it can only change a zero's sign or a NaN's bits
};

// All but the two codes of NaN.
const std::vector<Parameter>& parameters();

// Whether values that are each valid also go together.
bool is_consistent(const ParametricUnit& unit);

// Each changes one aspect of a unit, in every way. A search takes the best of them, or none.
using Move = std::function<std::vector<ParametricUnit>(const ParametricUnit&)>;

const std::vector<Move>& moves();

// How much there is to say about a unit. Of two that fit alike, the plainer is kept.
int complexity(const ParametricUnit& unit);

}  // namespace fp8check
