// Right and wrong kernels for bmm and linear, and the diagnosis that tries the wrong ones.
#pragma once

#include "core/operation.h"
#include "faults/mutant.h"

namespace fp8check {

std::vector<Specimen> bmm_mutants();
std::vector<Specimen> linear_mutants();

Specimen random_right_fms(const Operation& operation, Random random);

void diagnose_fms(const Case& failed, Verdict& verdict);

const FaultModel& linear_fault_model();

}  // namespace fp8check
