// Starting a kernel, on the instruction that a call asks for.
#pragma once

#include <vector>

#include "arch/multiply.h"
#include "kernels/archs.h"
#include "kernels/call.h"

#if defined(FP8CHECK_GPU)
#include "backends/gpu.h"
#endif

namespace fp8check::device {

#if defined(FP8CHECK_GPU)

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) entry(const Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(shared, blockIdx.x, static_cast<int>(threadIdx.x));
}

// Runs the kernel, and waits for it. `races`: its result depends on the order of its blocks.
template <class Kernel>
void launch(const Call& /*call*/, int64_t blocks, const Kernel& kernel, bool /*races*/ = false) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) unsupported("the grid is too large");
  entry<<<static_cast<unsigned>(blocks), Kernel::kThreads>>>(kernel);
  gpu::wait();
}

using Scratch = gpu::Buffer;

#else

// Blocks that race run one at a time, last first, so that every emulation gives the same bits.
template <class Kernel>
void launch(const Call& call, int64_t blocks, const Kernel& kernel, bool races = false) {
  using Shared = typename Kernel::Shared;
  EmulatedMachine machine = call.machine();
  if (races) {
    machine.parallel_for = [](int64_t count, const std::function<void(int64_t)>& body) {
      while (count > 0) body(--count);
    };
  }
  lanes::launch(machine, {blocks, Kernel::kThreads, Kernel::kLanes, sizeof(Shared)},
                [&](void* shared, int64_t block, int thread) {
                  kernel(*static_cast<Shared*>(shared), block, thread);
                });
}

// Memory between two kernels, with `fill` in every byte.
class Scratch {
 public:
  explicit Scratch(size_t bytes, uint8_t fill = 0xFF) : bytes_(bytes, fill) {}
  uint8_t* data() { return bytes_.data(); }

 private:
  std::vector<uint8_t> bytes_;
};

#endif

// The arch's fastest instruction for these operands, or the one that the key `unit` demands.
inline InstructionId choose_instruction(const Call& call, Operands operands) {
  const ArchRow& arch = arch_of(call);
  const std::string unit = call.key("unit");
  bool takes_formats = false;
  bool takes_scales = false;
  for (const ArchRow::Instruction& instruction : arch.instructions) {
    if (!instruction.takes(operands.a, operands.b)) continue;
    takes_formats = true;
    if (operands.scaled && !instruction.applies_scales) continue;
    takes_scales = true;
    if (unit == "any" || unit == instruction.unit) return instruction.id;
  }
  const std::string name = call.arch();
  const std::string formats =
      std::string(name_of(operands.a)) + " x " + std::string(name_of(operands.b));
  if (!takes_formats) unsupported(name + " has no instruction for " + formats);
  if (!takes_scales) {
    unsupported("the built-in kernel has no instruction that applies scales on " + name);
  }
  unsupported("the built-in kernel lacks unit=" + unit + " for " + formats + " on " + name);
}

// Calls run(Instruction{}) with that instruction.
template <class Run>
void with_instruction(const Call& call, Operands operands, Run run) {
  const InstructionId id = choose_instruction(call, operands);
#if !defined(__HIP__)
  if (id == InstructionId::wgmma) return run(Wgmma{});
  if (id == InstructionId::mma_sync) return run(MmaSync{});
  if (id == InstructionId::widened_f16) return run(WidenedF16{});
#endif
#if !defined(__CUDACC__)
  if (id == InstructionId::mfma) return run(Mfma{});
  if (id == InstructionId::scaled_mfma) return run(ScaledMfma{});
  if (id == InstructionId::wmma_8_bit) return run(Wmma<1>{});
  if (id == InstructionId::wmma_16_bit) return run(Wmma<2>{});
#endif
  unsupported("this back end is for another vendor's GPUs than " + call.arch());
}

}  // namespace fp8check::device
