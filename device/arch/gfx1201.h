// WMMA 16x16x16 in waves of 32, for elements of one byte or two.
#pragma once

#include "arch/tile.h"

namespace fp8check::device {

template <int kElement>
struct Wmma {
  static constexpr const char* kUnit = "wmma";
  static constexpr int kLanes = 32, kColumns = 16, kBytes = 16 * kElement, kSums = 8;
  using A = Registers<2 * kElement>;
  using B = A;

  FP8CHECK_DEVICE static A load_a(const Tile& tile, int row, int byte, int lane) {
    return load_runs<kLanes, kBytes, 8>(tile, row, byte, lane);
  }
  FP8CHECK_DEVICE static B load_b(const Tile& tile, int row, int byte, int lane) {
    return load_a(tile, row, byte, lane);
  }
  FP8CHECK_DEVICE static int row_of(int lane, int sum) { return lane / 16 * 8 + sum; }
  FP8CHECK_DEVICE static int column_of(int lane, int /*sum*/) { return lane % 16; }

#if defined(__HIP__)
#if defined(__gfx1200__) || defined(__gfx1201__)
#define FP8CHECK_WMMA(form, ...) c = __builtin_amdgcn_wmma_##form##_w32_gfx12(__VA_ARGS__)
#else
#define FP8CHECK_WMMA(form, ...) (void)a, (void)b, __builtin_trap()
#endif
  using Bytes = Vector<int32_t, 2>;
  using F16 = Vector<_Float16, 8>;
  using Bf16 = Vector<int16_t, 8>;

  FP8CHECK_DEVICE static void issue(Operands operands, A a, B b, float (&d)[kSums]) {
    auto c = read<Vector<float, kSums>>(d);
    if constexpr (kElement == 2) {
      if (operands.a == Format::f16) {
        FP8CHECK_WMMA(f32_16x16x16_f16, read<F16>(&a), read<F16>(&b), c);
      } else {
        FP8CHECK_WMMA(f32_16x16x16_bf16, read<Bf16>(&a), read<Bf16>(&b), c);
      }
    } else if (operands.e5m2_mask() == 0) {
      FP8CHECK_WMMA(f32_16x16x16_fp8_fp8, read<Bytes>(&a), read<Bytes>(&b), c);
    } else if (operands.e5m2_mask() == 1) {
      FP8CHECK_WMMA(f32_16x16x16_fp8_bf8, read<Bytes>(&a), read<Bytes>(&b), c);
    } else if (operands.e5m2_mask() == 2) {
      FP8CHECK_WMMA(f32_16x16x16_bf8_fp8, read<Bytes>(&a), read<Bytes>(&b), c);
    } else {
      FP8CHECK_WMMA(f32_16x16x16_bf8_bf8, read<Bytes>(&a), read<Bytes>(&b), c);
    }
    copy<sizeof c>(d, &c);
  }
  FP8CHECK_DEVICE static void issue(Operands, A a, B b, int32_t (&d)[kSums]) {
    auto c = read<Vector<int32_t, kSums>>(d);
    FP8CHECK_WMMA(i32_16x16x16_iu8, true, read<Bytes>(&a), true, read<Bytes>(&b), c, false);
    copy<sizeof c>(d, &c);
  }
#undef FP8CHECK_WMMA
#endif
};

}  // namespace fp8check::device
