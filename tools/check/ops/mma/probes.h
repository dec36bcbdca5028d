#pragma once

#include "core/operation.h"

namespace fp8check {

std::vector<Probe> mma_probes(const Plan& plan);

}  // namespace fp8check
