// The layer's functions, in 100 bits and then rounded to a double.
#pragma once

#include <vector>

namespace fp8check::oracle {

// Each z / sqrt(mean(z^2) + eps).
std::vector<double> normalised(const std::vector<double>& z, double eps);

double silu(double gate);

}  // namespace fp8check::oracle
