// The probes of bmm and linear, which are made from a8w8's.
#pragma once

#include "core/operation.h"

namespace fp8check {

std::vector<Probe> bmm_probes(const Plan& plan);
std::vector<Probe> linear_probes(const Plan& plan);

}  // namespace fp8check
