// A kernel whose threads never meet.
#pragma once

#include "kernels/launch.h"

namespace fp8check::device {

// Each thread takes several indices, which keeps the emulation's fibers few.
template <class Body>
struct ForEach {
  static constexpr int kThreads = 64, kLanes = 32, kTurns = 16;
  struct Shared {};

  int64_t count;
  Body body;

  FP8CHECK_DEVICE void operator()(Shared& /*shared*/, int64_t block, int thread) const {
    for (int turn = 0; turn < kTurns; ++turn) {
      const int64_t index = (block * kTurns + turn) * kThreads + thread;
      if (index < count) body(index);
    }
  }
};

// Calls body(index) on the device for each index in [0, count).
template <class Body>
void for_each(const Call& call, int64_t count, const Body& body) {
  using Kernel = ForEach<Body>;
  launch(call, pieces(count, Kernel::kThreads * Kernel::kTurns), Kernel{count, body});
}

}  // namespace fp8check::device
