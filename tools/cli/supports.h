#pragma once

#include "fp8check/case.h"

namespace fp8check::cli {

// From the values of --supports: strided or nan = true|false, and a dimension = MULTIPLE, MIN..MAX
// or MIN..MAX/MULTIPLE. Throws Error.
Supports parse_supports(const Keys& limits);

}  // namespace fp8check::cli
