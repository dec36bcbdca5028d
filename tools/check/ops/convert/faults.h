// Wrong and right casts, for the self-test and for diagnoses.
#pragma once

#include "core/operation.h"
#include "faults/mutant.h"
#include "quant/convert.h"

namespace fp8check {

Conversion conversion_of(const Case& contract);

// Fills in `out_scale`, if there is one, with `factor` times each scale.
void rescale(Case& filled, double factor);

struct ConvertFault {
  std::string kind, how;
  std::function<uint32_t(uint64_t input)> code;
};

std::vector<ConvertFault> convert_faults(const Conversion& conversion);

void diagnose_convert(const Case& failed, Verdict& verdict);
std::vector<Specimen> convert_mutants();
Specimen legal_convert(Random random);

const FaultModel& convert_fault_model();

}  // namespace fp8check
