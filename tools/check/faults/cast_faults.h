// Ways in which a cast to a narrow format goes wrong.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "fp8check/format.h"

namespace fp8check {

struct CastFault {
  std::string kind, how;
  // The code for a number `x` when the right cast would clamp it to +-`limit`, which may be Inf.
  std::function<uint32_t(double x, double limit)> code;
};

// Those that can arise in a cast to `out`.
std::vector<CastFault> cast_faults(Dtype out);

// Any two NaNs are the same, and the two zeros are not.
bool same_code(Dtype dtype, uint64_t first, uint64_t second);

}  // namespace fp8check
