// The ways in which attention goes wrong. The self-test runs them, and diagnosis tries them.
#pragma once

#include "faults/fault.h"
#include "ops/attention/cpu_kernel.h"

namespace fp8check {

// What a fault needs of the kernel's schedule. Its results depend on the tiles or on the splits, if
// it needs those.
constexpr Needs kTiles = own_need(0), kSplits = own_need(1), kNoTiles = own_need(2);
constexpr Needs kAscending = own_need(3), kExp2 = own_need(4);
// One query has no mask to speak of, and the first row, head or sequence hides some faults.
constexpr Needs kWholeSequence = own_need(5);

// With `paged`, those of a block table too.
const Faults<FlashKernel>& attention_faults(bool paged);

// The schedules that a diagnosis tries a fault with.
std::vector<FlashSchedule> schedules_for(const FaultInfo& fault);

void diagnose_attention(const Case& failed, Verdict& verdict);

}  // namespace fp8check
