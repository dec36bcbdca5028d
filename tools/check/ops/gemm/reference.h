#pragma once

#include <string>

#include "fp8check/case.h"
#include "gemm/gemm.h"
#include "ops/gemm/output.h"

namespace fp8check {

// Fills `out` as the unit's default schedule does, and says how. An assumed unit has no bits to
// give, so it gives the correctly rounded exact values. `unit_scales`: whether the unit can apply
// e8m0 scales. If not, it is emptied wherever they change.
std::string compute_gemm(const Gemm& gemm, const Unit& unit, Tensor& out, bool unit_scales = false);

// Whether exact arithmetic confirms what compute_gemm() gave.
bool gemm_agrees_with_oracle(const Gemm& gemm, const Unit& unit, const Tensor& out);

// The part of `out` that belongs to one of a case's Gemms.
Tensor output_of(const Case& filled, int64_t index);
GemmOutput as_judged(const Case& judged, const Gemm& gemm, const Tensor& out);

}  // namespace fp8check
