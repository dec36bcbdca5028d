// Starting a kernel, on the instruction that a call asks for.
#pragma once

#include <vector>

#include "arch/multiply.h"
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

// Calls run(Instruction{}) with the arch's fastest instruction for these operands, or with the one
// that the key `unit` demands.
template <class Run>
void with_instruction(const Call& call, Operands operands, Run run) {
  const std::string arch = call.arch();
  const std::string unit = call.key("unit");
  const auto native = [&](Format format) {
    const bool fnuz = format == Format::e4m3fnuz || format == Format::e5m2fnuz;
    return is_fp8(format) && (arch == "cpu" || fnuz == (arch == "gfx942"));
  };
  const bool fp8 = native(operands.a) && native(operands.b);
  const bool half = operands.a == Format::f16 || operands.a == Format::bf16;
  const std::string formats =
      std::string(name_of(operands.a)) + " x " + std::string(name_of(operands.b));
  if (!fp8 && (operands.a != operands.b || !(half || operands.a == Format::int8))) {
    unsupported(arch + " has no instruction for " + formats);
  }
  if (operands.scaled && !(fp8 && arch == "gfx950")) {
    unsupported("the built-in kernel has no instruction that applies scales on " + arch);
  }
  const auto allows = [&](const char* name) { return unit == "any" || unit == name; };
#if !defined(__HIP__)
  if (arch == "sm_90" && allows(Wgmma::kUnit)) return run(Wgmma{});
  if (arch.starts_with("sm_") && allows(MmaSync::kUnit)) return run(MmaSync{});
  if (arch == "sm_90" && fp8 && allows(WidenedF16::kUnit)) return run(WidenedF16{});
#endif
#if !defined(__CUDACC__)
  if (arch == "gfx950" && fp8 && allows(Mfma::kUnit)) return run(ScaledMfma{});
  if ((arch == "gfx942" || arch == "gfx950") && allows(Mfma::kUnit)) return run(Mfma{});
  if ((arch == "gfx1201" && allows(Wmma<1>::kUnit)) || (arch == "cpu" && allows("exact"))) {
    return half ? run(Wmma<2>{}) : run(Wmma<1>{});
  }
#endif
  unsupported("the built-in kernel lacks unit=" + unit + " for " + formats + " on " + arch);
}

}  // namespace fp8check::device
