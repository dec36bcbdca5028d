// The parameters of a ParametricUnit: as a table, which the profile's format and the search both
// read, and in words.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "numerics/names.h"
#include "units/parametric_unit.h"

namespace fp8check {

struct Parameter {
  std::string name;
  std::vector<int> values;  // all that it may take
  Names words;              // how a profile writes the first few; the rest are numbers
  std::function<int(const ParametricUnit&)> get;
  std::function<void(ParametricUnit&, int)> set;
};

// All but the two codes of NaN.
const std::vector<Parameter>& parameters();

// Whether values that are each valid also go together.
bool is_consistent(const ParametricUnit& unit);

// The unit in plain words: one sentence for each thing that it does, in order.
Names in_words(const ParametricUnit& unit);

}  // namespace fp8check
