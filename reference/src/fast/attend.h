#pragma once

#include "attention/attention.h"

namespace fp8check::fast {

// Stores attend() of every row in `out`, with the scalar model's bits. `unit` is as for
// Head::dots(). Memory grows with the keys, and never with their square.
void attend_all(const Attention& attention, const std::optional<Unit>& unit, Tensor& out);

}  // namespace fp8check::fast
