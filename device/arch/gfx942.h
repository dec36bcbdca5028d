// MFMA: 16x16x32 for 8-bit operands and 16x16x16 for 16-bit ones. FP8 is fnuz on gfx942. gfx950
// uses this for everything but FP8.
#pragma once

#include "arch/tile.h"

namespace fp8check::device {

struct Mfma {
  static constexpr const char* kUnit = "mfma";
  static constexpr int kLanes = 64, kColumns = 16, kBytes = 32, kSums = 4;
  using A = Registers<2>;
  using B = A;

  FP8CHECK_DEVICE static A load_a(const Tile& tile, int row, int byte, int lane) {
    return load_runs<kLanes, kBytes, 8>(tile, row, byte, lane);
  }
  FP8CHECK_DEVICE static B load_b(const Tile& tile, int row, int byte, int lane) {
    return load_a(tile, row, byte, lane);
  }
  FP8CHECK_DEVICE static int row_of(int lane, int sum) { return lane / 16 * 4 + sum; }
  FP8CHECK_DEVICE static int column_of(int lane, int /*sum*/) { return lane % 16; }

#if defined(__HIP__)
#if defined(__gfx942__) || defined(__gfx950__)
#define FP8CHECK_MFMA(form, ...) \
  c = __builtin_amdgcn_mfma_##form(read<__VA_ARGS__>(&a), read<__VA_ARGS__>(&b), c, 0, 0, 0)
#else
#define FP8CHECK_MFMA(form, ...) (void)a, (void)b, __builtin_trap()
#endif

  FP8CHECK_DEVICE static void issue(Operands operands, A a, B b, float (&d)[kSums]) {
    auto c = read<Vector<float, kSums>>(d);
    if (operands.a == Format::f16) {
      FP8CHECK_MFMA(f32_16x16x16f16, Vector<_Float16, 4>);
    } else if (operands.a == Format::bf16) {
      FP8CHECK_MFMA(f32_16x16x16bf16_1k, Vector<int16_t, 4>);
    } else if (operands.e5m2_mask() == 0) {
      FP8CHECK_MFMA(f32_16x16x32_fp8_fp8, int64_t);
    } else if (operands.e5m2_mask() == 1) {
      FP8CHECK_MFMA(f32_16x16x32_fp8_bf8, int64_t);
    } else if (operands.e5m2_mask() == 2) {
      FP8CHECK_MFMA(f32_16x16x32_bf8_fp8, int64_t);
    } else {
      FP8CHECK_MFMA(f32_16x16x32_bf8_bf8, int64_t);
    }
    copy<sizeof c>(d, &c);
  }
  FP8CHECK_DEVICE static void issue(Operands, A a, B b, int32_t (&d)[kSums]) {
    auto c = read<Vector<int32_t, kSums>>(d);
    FP8CHECK_MFMA(i32_16x16x32_i8, int64_t);
    copy<sizeof c>(d, &c);
  }
#undef FP8CHECK_MFMA
#endif
};

}  // namespace fp8check::device
