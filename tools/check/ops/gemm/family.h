// The schedules that real kernels use.
#pragma once

#include <vector>

#include "gemm/schedule.h"

namespace fp8check {

// Ascending K, no split, and the longest runs that the contract allows.
Schedule default_schedule(const Gemm& gemm, const Unit& unit);

// The default schedule with each likely way of cutting K into slices and runs, the likeliest first.
std::vector<Schedule> cuttings(const Gemm& gemm, const Unit& unit);

// Each cutting with each likely form of the f32 arithmetic. Some of them are illegal.
std::vector<Schedule> family(const Gemm& gemm, const Unit& unit);

}  // namespace fp8check
