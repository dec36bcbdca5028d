// Ways in which a cast to or from a narrow format goes wrong.
#pragma once

#include "faults/fault.h"

namespace fp8check {

// The code for a number `x` when the right cast would clamp it to +-`limit`, which may be Inf.
using Cast = std::function<uint32_t(double x, double limit)>;

// Those that can arise in a cast to `out`. Each replaces the whole cast.
Faults<Cast> cast_faults(Dtype out);

// A code's value if it always had its hidden bit, and were never Inf or NaN.
double as_normal(Dtype dtype, uint64_t code);

// The cast of the one with this id. Throws Error.
Cast faulty_cast(Dtype out, const std::string& id);

}  // namespace fp8check
