// Right and wrong mixtures of experts, and the diagnosis that tries the wrong ones.
#pragma once

#include "core/operation.h"
#include "faults/mutant.h"

namespace fp8check {

std::vector<Specimen> moe_mutants();
Specimen random_right_moe(Random random);

// Tries each fault on the token with the most wrong elements.
void diagnose_moe(const Case& failed, Verdict& verdict);

const FaultModel& moe_fault_model();

}  // namespace fp8check
