// Right and wrong kernels for bmm and linear, and the diagnosis that tries the wrong ones.
#pragma once

#include "faults/model.h"

namespace fp8check {

const FaultModel& linear_fault_model();

}  // namespace fp8check
