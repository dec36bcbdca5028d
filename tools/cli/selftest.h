#pragma once

#include "options.h"

namespace fp8check::cli {

// Returns the exit status.
int selftest(const Options& options);

}  // namespace fp8check::cli
