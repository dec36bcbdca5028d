// What differs between nvcc, HIP and the emulation, as a kernel sees it.
//
// A kernel is a copyable struct that holds its arguments, and has
//   static constexpr int kThreads, kLanes;   threads in a block, and in a wave
//   struct Shared;                           its shared memory, which starts undefined
//   FP8CHECK_DEVICE void operator()(Shared&, int64_t block, int thread) const;
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define FP8CHECK_GPU
#define FP8CHECK_DEVICE __device__ inline
#define FP8CHECK_ANYWHERE __host__ __device__ inline
#define FP8CHECK_UNROLL _Pragma("unroll")
#else
#include "backends/lanes.h"
#define FP8CHECK_DEVICE inline
#define FP8CHECK_ANYWHERE inline
#define FP8CHECK_UNROLL
#endif

namespace fp8check::device {

// Waits for the whole block, whose shared-memory stores are then visible, to matrix units too.
FP8CHECK_DEVICE void barrier() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
#if defined(FP8CHECK_GPU)
  __syncthreads();
#else
  lanes::barrier();
#endif
}

template <int kBytes>
FP8CHECK_DEVICE void copy(void* to, const void* from) {
#if defined(__CUDACC__)
  memcpy(to, from, kBytes);
#else
  __builtin_memcpy(to, from, kBytes);
#endif
}

// The value that starts at any address.
template <class T>
FP8CHECK_DEVICE T read(const void* from) {
  T value;
  copy<sizeof(T)>(&value, from);
  return value;
}

// Replaces *value by change(*value), atomically among all blocks.
template <class Change>
FP8CHECK_DEVICE void update(float* value, Change change) {
  auto* word = reinterpret_cast<uint32_t*>(value);
  for (uint32_t expected = 0;;) {
    const float changed = change(read<float>(&expected));
#if defined(__CUDACC__)
    const uint32_t found = atomicCAS(word, expected, read<uint32_t>(&changed));
#else
    const uint32_t found = __sync_val_compare_and_swap(word, expected, read<uint32_t>(&changed));
#endif
    if (found == expected) return;
    expected = found;
  }
}

FP8CHECK_DEVICE int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }

}  // namespace fp8check::device
