#pragma once

#include "core/operation.h"

namespace fp8check {

std::vector<Probe> quantizer_probes(const Plan& plan);

// Activations: bell-shaped, with rows of different sizes and a few outlier channels.
Tensor realistic_input(Dtype dtype, const Shape& shape, Random random);

}  // namespace fp8check
