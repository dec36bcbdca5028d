// Right and wrong mixtures of experts, and the diagnosis that tries the wrong ones.
#pragma once

#include "faults/model.h"

namespace fp8check {

const FaultModel& moe_fault_model();

}  // namespace fp8check
