// The NaN and Inf among a quantizer's codes.
#pragma once

#include "ops/quant/fit.h"

namespace fp8check {

bool has_non_finite(const Tensor& codes);

// Where the first one comes from; empty if there is none.
std::string origin_of_non_finite(const QuantOutputs& outputs);

// With no recipe declared, a block whose inputs are all finite may hold none. This gives the
// failure if one does. `recipes` names those that the outputs follow, and so would allow it.
std::optional<Verdict> finite_input_failure(const QuantOutputs& outputs,
                                            const std::function<Names()>& recipes);

}  // namespace fp8check
