// Hopper's wgmma, and the FP8 multiplication that Triton puts in its place for short tiles.
#pragma once

#include "arch/sm_89.h"

namespace fp8check::device {

// m64n8k32 or m64n8k16. Four warps issue it together. Each holds 16 rows of A and of the result,
// as for mma.sync, and B stays in shared memory.
struct Wgmma : MmaSync {
  static constexpr const char* kUnit = "wgmma";
  using B = uint64_t;  // a matrix descriptor, with no swizzling

  FP8CHECK_DEVICE static B load_b(const Tile& tile, int row, int byte, int /*lane*/) {
#if defined(__CUDACC__)
    const uint64_t address = __cvta_generic_to_shared(tile.at(row, byte)) & 0x3FFFF;
#else
    const uint64_t address = tile.at(row, byte) - lanes::shared_memory();
#endif
    return address >> 4 | uint64_t{Tile::kNextChunk >> 4} << 16 |
           uint64_t{Tile::kNextRows >> 4} << 32;
  }

#if defined(__CUDACC__)
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define FP8CHECK_WGMMA(form, modifiers, sum)                                                \
  asm volatile(                                                                             \
      "wgmma.fence.sync.aligned;\n"                                                         \
      "wgmma.mma_async.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, 1" modifiers \
      ";\n"                                                                                 \
      "wgmma.commit_group.sync.aligned;\n"                                                  \
      "wgmma.wait_group.sync.aligned 0;"                                                    \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                          \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b)          \
      : "memory")
#else
#define FP8CHECK_WGMMA(form, modifiers, sum) __trap()
#endif

  FP8CHECK_DEVICE static void issue(Operands operands, A a, B b, float (&d)[kSums]) {
    if (operands.a == Format::f16) {
      FP8CHECK_WGMMA("m64n8k16.f32.f16.f16", ", 1, 1, 0", "+f");
    } else if (operands.a == Format::bf16) {
      FP8CHECK_WGMMA("m64n8k16.f32.bf16.bf16", ", 1, 1, 0", "+f");
    } else if (operands.e5m2_mask() == 0) {
      FP8CHECK_WGMMA("m64n8k32.f32.e4m3.e4m3", ", 1, 1", "+f");
    } else if (operands.e5m2_mask() == 1) {
      FP8CHECK_WGMMA("m64n8k32.f32.e4m3.e5m2", ", 1, 1", "+f");
    } else if (operands.e5m2_mask() == 2) {
      FP8CHECK_WGMMA("m64n8k32.f32.e5m2.e4m3", ", 1, 1", "+f");
    } else {
      FP8CHECK_WGMMA("m64n8k32.f32.e5m2.e5m2", ", 1, 1", "+f");
    }
  }
  FP8CHECK_DEVICE static void issue(Operands, A a, B b, int32_t (&d)[kSums]) {
    FP8CHECK_WGMMA("m64n8k32.s32.s8.s8", "", "+r");
  }
#undef FP8CHECK_WGMMA
#endif
};

// FP8 operands, widened for two f16 instructions.
struct WidenedF16 : MmaSync {
  static constexpr const char* kUnit = "widened-f16";

#if defined(__CUDACC__)
  using MmaSync::issue;
  FP8CHECK_DEVICE static void issue(Operands operands, A a, B b, float (&d)[kSums]) {
    issue_widened(operands, a, b, d);
  }
#endif
};

}  // namespace fp8check::device
