// The bare matrix instruction: out = c + a * transpose(b), as one chain in ascending k. It has no
// freedom, so on a known unit every bit is fixed.
#pragma once

#include "core/contract.h"
#include "core/mma_operands.h"
#include "core/plan.h"

namespace fp8check {

ProbeTable mma_probes(const Plan& plan);

const FaultModel& mma_fault_model();

}  // namespace fp8check
