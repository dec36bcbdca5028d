// What a few rows say about how an output was computed.
#pragma once

#include "fp8check/report.h"
#include "ops/attention/keys.h"

namespace fp8check {

// Names the faults that would explain the rows of the verdict's worst elements.
void diagnose(const Attention& attention, const Tensor& out, Verdict& verdict);

// Sets the verdict's unit, and fails it if that is not the one demanded.
void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict);

}  // namespace fp8check
