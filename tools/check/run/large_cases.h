// Leaving the large cases of the covering design out of a run that cannot afford them.
#pragma once

#include "fp8check/case.h"
#include "numerics/names.h"

namespace fp8check {

// What limits the run. Each of the last two is also short of the host's memory.
enum class Scarce : uint8_t { memory, emulation_time, file_space };

// Takes them out of the request's plan, and returns their names, the smallest first.
Names leave_out_large_cases(const Request& request, Scarce scarce, std::vector<PlannedCase>& cases);

}  // namespace fp8check
