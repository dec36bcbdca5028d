#pragma once

#include "fast/multiply.h"

namespace fp8check::fast {

// multiply(), for any unit of this family, with MX scales or none.
void multiply(const ParametricUnit& unit, const Panel& a, const Panel& b, int64_t k, float* c);

}  // namespace fp8check::fast
