#pragma once

#include <span>

#include "fp8check/report.h"

namespace fp8check {

// For the cases of one kernel under one contract. With no recipe declared, each may fit a different
// one, though no recipe describes the kernel. This fails those that the commonest does not fit.
void hold_to_one_recipe(std::span<Verdict> cases);

}  // namespace fp8check
