// The CUDA or the HIP runtime, behind one set of names. Failures throw Refusal.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/call.h"

namespace fp8check::device::gpu {

// Waits for every kernel launched so far.
void wait();

// Memory on the GPU, with `fill` in every byte.
class Buffer {
 public:
  explicit Buffer(size_t bytes, uint8_t fill = 0xFF);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  [[nodiscard]] uint8_t* data() const { return static_cast<uint8_t*>(memory_); }

 private:
  void* memory_;
};

using Run = void (*)(const Call& call);

// A plug-in for the first visible GPU. It refuses calls that are meant for another arch.
fp8check_plugin plugin(const char* name, Run run);

}  // namespace fp8check::device::gpu
