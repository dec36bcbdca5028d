// What a few rows say about the unit that multiplied q and k.
#pragma once

#include "fp8check/report.h"
#include "ops/attention/contract.h"

namespace fp8check {

// Sets the verdict's unit, and fails it if that is not the one demanded.
void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict);

}  // namespace fp8check
