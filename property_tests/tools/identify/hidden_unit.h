// Results of a unit that the code under test is not told about.
#pragma once

#include <functional>
#include <vector>

#include "fp8check/case.h"
#include "units/unit.h"

namespace fp8check::testing {

using Outputs = std::function<Tensor(const Case&)>;

Outputs outputs_of(const Unit& unit);

// What `gen --kernel mma --arch gfx950` writes, filled in.
std::vector<Case> filled_cases(const Outputs& outputs, const Keys& keys = {}, uint64_t seed = 1,
                               Level level = Level::standard);

// Two levels of windows, as the reports about gfx950 suggest.
Unit two_level_unit();

// Outside the family: its steps have 24 products.
Unit odd_unit();

}  // namespace fp8check::testing
