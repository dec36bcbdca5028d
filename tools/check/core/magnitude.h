// Holding a case to a kernel's limit on the size of its inputs. See docs/cases.md#shapes.
#pragma once

#include "core/signature.h"

namespace fp8check {

// Throws Error for a limit that leaves probes too little room.
void check_magnitude(double limit);

// Scales parts of the f32, bf16 and f16 inputs down by powers of two, until no finite element is
// over the limit. Scales stay as they are, and so does every part that is within it.
void limit_magnitude(const Signature& signature, double limit, Case& made);

}  // namespace fp8check
