#pragma once

#include "core/plan.h"

namespace fp8check {

ProbeTable quantizer_probes(const Plan& plan);

}  // namespace fp8check
