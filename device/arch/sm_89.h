// mma.sync, on sm_80 and everything later: m16n8k32 for 8-bit operands, m16n8k16 for 16-bit ones.
// Before sm_89 it takes no FP8, which is widened to f16.
#pragma once

#include "arch/fp8.h"
#include "arch/tile.h"

namespace fp8check::device {

struct MmaSync {
  static constexpr const char* kUnit = "mma.sync";
  static constexpr int kLanes = 32, kColumns = 8, kBytes = 32, kSums = 4;
  using A = Registers<4>;
  using B = Registers<2>;

  FP8CHECK_DEVICE static A load_a(const Tile& tile, int row, int byte, int lane) {
    row += lane / 4;
    byte += lane % 4 * 4;
    return {{read<uint32_t>(tile.at(row, byte)), read<uint32_t>(tile.at(row + 8, byte)),
             read<uint32_t>(tile.at(row, byte + 16)), read<uint32_t>(tile.at(row + 8, byte + 16))}};
  }
  FP8CHECK_DEVICE static B load_b(const Tile& tile, int row, int byte, int lane) {
    row += lane / 4;
    byte += lane % 4 * 4;
    return {{read<uint32_t>(tile.at(row, byte)), read<uint32_t>(tile.at(row, byte + 16))}};
  }
  FP8CHECK_DEVICE static int row_of(int lane, int sum) { return lane / 4 + sum / 2 * 8; }
  FP8CHECK_DEVICE static int column_of(int lane, int sum) { return lane % 4 * 2 + sum % 2; }

#if defined(__CUDACC__)
#define FP8CHECK_MMA(shape, types, sum)                                              \
  asm volatile("mma.sync.aligned." shape ".row.col." types                           \
               " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"              \
               : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                          \
               : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), \
                 "r"(b.words[0]), "r"(b.words[1]))

  template <int kWords>
  FP8CHECK_DEVICE static Registers<kWords> widen(Format format, Registers<kWords> x, int half) {
    FP8CHECK_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const auto pair = static_cast<uint16_t>(x.words[i] >> 16 * half);
#if __CUDA_ARCH__ < 890
      x.words[i] = to_f16(from_fp8(format, pair & 0xFF)) |
                   uint32_t{to_f16(from_fp8(format, pair >> 8))} << 16;
#else
      if (format == Format::e5m2) {
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(x.words[i]) : "h"(pair));
      } else {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(x.words[i]) : "h"(pair));
      }
#endif
    }
    return x;
  }

  FP8CHECK_DEVICE static void issue_f16(A a, B b, float (&d)[kSums]) {
    FP8CHECK_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  }

  // FP8 operands, as two f16 instructions. The first takes the low half of each register.
  FP8CHECK_DEVICE static void issue_widened(Operands operands, A a, B b, float (&d)[kSums]) {
    for (int half = 0; half < 2; ++half) {
      issue_f16(widen(operands.a, a, half), widen(operands.b, b, half), d);
    }
  }

  FP8CHECK_DEVICE static void issue(Operands operands, A a, B b, float (&d)[kSums]) {
    if (operands.a == Format::f16) {
      issue_f16(a, b, d);
    } else if (operands.a == Format::bf16) {
      FP8CHECK_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
#if __CUDA_ARCH__ < 890
    } else {
      issue_widened(operands, a, b, d);
#else
    } else if (operands.e5m2_mask() == 0) {
      FP8CHECK_MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
    } else if (operands.e5m2_mask() == 1) {
      FP8CHECK_MMA("m16n8k32", "f32.e4m3.e5m2.f32", "+f");
    } else if (operands.e5m2_mask() == 2) {
      FP8CHECK_MMA("m16n8k32", "f32.e5m2.e4m3.f32", "+f");
    } else {
      FP8CHECK_MMA("m16n8k32", "f32.e5m2.e5m2.f32", "+f");
#endif
    }
  }
  FP8CHECK_DEVICE static void issue(Operands, A a, B b, int32_t (&d)[kSums]) {
    FP8CHECK_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  }
#undef FP8CHECK_MMA
#endif
};

}  // namespace fp8check::device
