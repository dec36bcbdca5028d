#pragma once

#include "numerics/names.h"
#include "units/unit.h"

namespace fp8check {

// The unit in plain words: one sentence for each thing that it does, in order.
Names in_words(const ParametricUnit& unit);

}  // namespace fp8check
