// The verdict by `bound`. docs/verdicts.md explains the method.
#pragma once

#include "fp8check/report.h"
#include "ops/gemm/output.h"

namespace fp8check {

// What an output shows of the unit behind it.
enum class AccumulatorClass : uint8_t {
  unknown,
  narrow,  // it has the run sums of a 13-bit unit
  wide     // it has the exact sums, but for f32 rounding
};

// `narrow` is a legal schedule on a 13-bit unit.
AccumulatorClass identify(const GemmOutput& output, const Schedule& narrow);

// Whether the limits then leave room for nothing but f32 rounding and the choice of cuts.
bool is_tight(const Gemm& gemm, AccumulatorClass accumulator_class);

Verdict judge_by_bound(const GemmOutput& output, const Schedule& narrow,
                       AccumulatorClass accumulator_class);

}  // namespace fp8check
