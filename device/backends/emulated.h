// The built-in kernels on the host, with one fiber for each lane. Emulation is handed a matrix
// unit, so it checks indexing, tiling and barriers, and never the hardware's arithmetic.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "fp8check/plugin.h"

namespace fp8check::device {

// One floating-point matrix instruction, with its operands gathered from the lanes.
struct MatrixInstruction {
  std::string_view unit;  // "wgmma", "mma.sync", "widened-f16", "mfma" or "wmma"
  std::string_view a_dtype, b_dtype;
  int64_t m, n, k;
  const void* a;            // [m, k], contiguous, with k as the instruction numbers it
  const void* b;            // [n, k]
  const uint8_t* a_scales;  // e8m0 [m, k/32], or null
  const uint8_t* b_scales;  // e8m0 [n, k/32], or null
  float* c;                 // [m, n], replaced by the result
  int64_t padding = 0;      // how much of k the kernel filled with zeros
};

using Multiply = std::function<void(const MatrixInstruction&)>;

struct EmulatedMachine {
  Multiply multiply;  // called from several threads at once
  std::function<void(int64_t count, const std::function<void(int64_t)>& body)> parallel_for;
  std::function<float(float)> exp2{};  // the special-function unit's; if empty, the host's
};

// Takes host memory, and runs the kernels of the arch that each call names. `machine` must outlive
// the result.
fp8check_plugin emulated_backend(EmulatedMachine* machine);

}  // namespace fp8check::device
