// The quantizers' fault model, and the right quantizers that fused kernels share with it.
#pragma once

#include "faults/model.h"
#include "ops/quant/faults.h"

namespace fp8check {

// A contract of this quantizer with a recipe declared, and whichever other keys go with it.
Case random_quantizer_contract(const std::string& operation, Random& random);

// A quantizer that takes a random set of the freedoms that its recipe gives. It adds them to the
// description of `kernel`, and a shape to its request. Some keep finite input finite, and for them
// the recipe is taken out of the request.
QuantKernel random_quantizer(const QuantContract& setting, Random& random, CpuKernel& kernel);

const FaultModel& quant_fault_model();

}  // namespace fp8check
