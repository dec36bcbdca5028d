// The probes of bmm and linear, which are made from a8w8's.
#pragma once

#include "core/plan.h"

namespace fp8check {

ProbeTable bmm_probes(const Plan& plan);
ProbeTable linear_probes(const Plan& plan);

}  // namespace fp8check
