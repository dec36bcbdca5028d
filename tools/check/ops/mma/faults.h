// The ways in which a bare matrix instruction goes wrong, and kernels that do so.
#pragma once

#include "core/operation.h"
#include "faults/mutant.h"

namespace fp8check {

// Names each fault that gives every wrong element.
void diagnose_mma(const Case& failed, Verdict& verdict);

std::vector<Specimen> mma_mutants();
Specimen legal_mma(Random random);

const FaultModel& mma_fault_model();

}  // namespace fp8check
