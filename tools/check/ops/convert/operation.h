// What the parts of the operation `convert` share.
#pragma once

#include "core/plan.h"
#include "faults/model.h"
#include "quant/convert.h"

namespace fp8check {

Conversion conversion_of(const Case& contract);

// Fills in `out_scale`, if there is one, with `factor` times each scale.
void rescale(Case& filled, double factor);

ProbeTable convert_probes(const Plan& plan);
const FaultModel& convert_fault_model();

}  // namespace fp8check
