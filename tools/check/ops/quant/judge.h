#pragma once

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

// Against the declared recipe, or else against each recipe, and then finite input must stay finite.
Verdict judge_quantizer(const Case& judged);

}  // namespace fp8check
