#pragma once

#include "core/operation.h"

namespace fp8check {

std::vector<Probe> moe_probes(const Plan& plan);

}  // namespace fp8check
