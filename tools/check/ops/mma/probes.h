#pragma once

#include "core/plan.h"

namespace fp8check {

ProbeTable mma_probes(const Plan& plan);

}  // namespace fp8check
