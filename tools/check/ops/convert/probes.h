#pragma once

#include "core/plan.h"

namespace fp8check {

ProbeTable convert_probes(const Plan& plan);

}  // namespace fp8check
