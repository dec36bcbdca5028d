// Highway's configuration. Include this before any Highway header.
#pragma once

// Kernels keep vectors in arrays, which scalable vectors forbid. SSSE3 cannot round to an integer.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

#include <hwy/targets.h>

#include <cstdint>

namespace fp8check::fast {

// Operands are unpacked in strips of this many rows, one row to a lane, and this much K at most.
constexpr int64_t kStrip = 16;
constexpr int64_t kDepth = 128;

}  // namespace fp8check::fast
