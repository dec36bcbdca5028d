// The ways in which `paged-store` goes wrong. The self-test runs them, and diagnosis tries them.
#pragma once

#include "faults/model.h"

namespace fp8check {

const FaultModel& kv_store_fault_model();

}  // namespace fp8check
