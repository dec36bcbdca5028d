// The ways in which a bare matrix instruction goes wrong, and kernels that do so.
#pragma once

#include "faults/model.h"

namespace fp8check {

const FaultModel& mma_fault_model();

}  // namespace fp8check
