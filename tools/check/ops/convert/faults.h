// Wrong and right casts, for the self-test and for diagnoses.
#pragma once

#include "faults/model.h"
#include "quant/convert.h"

namespace fp8check {

Conversion conversion_of(const Case& contract);

// Fills in `out_scale`, if there is one, with `factor` times each scale.
void rescale(Case& filled, double factor);

const FaultModel& convert_fault_model();

}  // namespace fp8check
