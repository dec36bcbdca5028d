// Faults of a quantizer inside another operation that only tiny inputs show.
#pragma once

#include "faults/fault.h"
#include "ops/quant/cpu_kernel.h"

namespace fp8check {

// For a recipe that has a floor. Each name starts with `prefix`.
Faults<QuantHooks> floor_faults(const std::string& prefix);

}  // namespace fp8check
