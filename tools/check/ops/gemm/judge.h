#pragma once

#include <string>

#include "fp8check/report.h"
#include "ops/gemm/exact.h"

namespace fp8check {

// By the strongest method that applies: exact, replay, or bound.
Verdict judge_gemm(const GemmOutput& output);

// Explains a failure by an illegal schedule, if one reproduces every element.
void name_illegal_schedule(const GemmOutput& output, Verdict& verdict);

// Where the output's first NaN or Inf arose, in words; empty if it has none.
std::string origin_of_non_finite(const GemmOutput& output);

}  // namespace fp8check
