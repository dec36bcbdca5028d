// What a run's outputs show of the kernel, beside the verdict.
#pragma once

#include "report/lines.h"

namespace fp8check {

// Sentences on its accumulator, its recipe and its softmax weights, the most important first.
Names findings_of(const Report& report);

}  // namespace fp8check
