// A GPU's threads as fibers. A wave runs alone until it reaches a barrier, and shared memory starts
// as poison, so a kernel that lacks a barrier gives wrong results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "backends/emulated.h"

namespace fp8check::device::lanes {

struct Grid {
  int64_t blocks;
  int threads;  // in a block
  int lanes;    // in a wave
  size_t shared_bytes;
};

using Body = std::function<void(void* shared, int64_t block, int thread)>;

void launch(const EmulatedMachine& machine, const Grid& grid, const Body& body);

// The functions below are for a running body.

void barrier();

const uint8_t* shared_memory();

float exp2(float x);

// An instruction of the whole wave. Each lane brings its state; `execute` runs once, on them all.
using Collective = void (*)(const EmulatedMachine& machine, void* const* states);
void collective(Collective execute, void* state);

}  // namespace fp8check::device::lanes
