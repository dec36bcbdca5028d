// The ways in which `paged-store` goes wrong. The self-test runs them, and diagnosis tries them.
#pragma once

#include "core/operation.h"
#include "faults/mutant.h"

namespace fp8check {

std::vector<Specimen> store_mutants();
Specimen legal_store(Random random);

void diagnose_store(const Case& failed, Verdict& verdict);

const FaultModel& kv_store_fault_model();

}  // namespace fp8check
