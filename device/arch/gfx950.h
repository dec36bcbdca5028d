// The 16x16x128 f8f6f4 MFMA, for FP8 operands with or without e8m0 scales.
#pragma once

#include "arch/gfx942.h"

namespace fp8check::device {

struct ScaledMfma : Mfma {
  static constexpr int kBytes = 128;
  struct A {
    Registers<8> codes;  // two runs of 16
    int32_t scale;       // of 32 consecutive k, which are not this lane's own
  };
  using B = A;

  FP8CHECK_DEVICE static A load_a(const Tile& tile, int row, int byte, int lane) {
    return {load_runs<kLanes, kBytes, 16>(tile, row, byte, lane),
            tile.scales[row + lane % 16][lane / 16]};
  }
  FP8CHECK_DEVICE static B load_b(const Tile& tile, int row, int byte, int lane) {
    return load_a(tile, row, byte, lane);
  }

#if defined(__HIP__)
#if defined(__gfx950__)
#define FP8CHECK_MFMA(a_format, b_format)                                                     \
  c = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(read<Vector<int32_t, 8>>(&a.codes),    \
                                                       read<Vector<int32_t, 8>>(&b.codes), c, \
                                                       a_format, b_format, 0, a.scale, 0, b.scale)
#else
#define FP8CHECK_MFMA(a_format, b_format) __builtin_trap()
#endif

  FP8CHECK_DEVICE static void issue(Operands operands, A a, B b, float (&d)[kSums]) {
    if (!operands.scaled) a.scale = b.scale = 127;  // 2^0
#if defined(__gfx950__)
    // Clang 20 would put a constant in a scalar register, where the GPU takes the scale from bits
    // 30 to 23, and so reads 2^-127.
    asm("" : "+v"(a.scale), "+v"(b.scale));
#endif
    auto c = read<Vector<float, kSums>>(d);
    if (operands.e5m2_mask() == 0) {
      FP8CHECK_MFMA(0, 0);
    } else if (operands.e5m2_mask() == 1) {
      FP8CHECK_MFMA(0, 1);
    } else if (operands.e5m2_mask() == 2) {
      FP8CHECK_MFMA(1, 0);
    } else {
      FP8CHECK_MFMA(1, 1);
    }
    copy<sizeof c>(d, &c);
  }
  // int8 goes to Mfma.
  FP8CHECK_DEVICE static void issue(Operands, A, B, int32_t (&)[kSums]) { __builtin_trap(); }
#undef FP8CHECK_MFMA
#endif
};

}  // namespace fp8check::device
