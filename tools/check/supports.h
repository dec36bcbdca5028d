// A kernel's limits, as --supports spells them.
#pragma once

#include "fp8check/case.h"

namespace fp8check {

// A dimension is MULTIPLE, MIN..MAX or MIN..MAX/MULTIPLE. "strided" and "nan" are true or false,
// and a kind of probe that is waived is false. Throws Error.
Supports parse_supports(const Keys& limits);

// The inverse.
Keys limits_of(const Supports& supports);

}  // namespace fp8check
