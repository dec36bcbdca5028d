// The members of the family that lie next to one.
#pragma once

#include <functional>
#include <vector>

#include "units/unit.h"

namespace fp8check {

// Each changes one aspect of a unit, in every way. A search takes the best of them, or none.
using Move = std::function<std::vector<ParametricUnit>(const ParametricUnit&)>;

const std::vector<Move>& moves();

// How much there is to say about a unit. Of two that fit alike, the plainer is kept.
int complexity(const ParametricUnit& unit);

}  // namespace fp8check
