#pragma once

#include "core/operation.h"

namespace fp8check {

std::vector<Probe> convert_probes(const Plan& plan, bool with_scale);

}  // namespace fp8check
