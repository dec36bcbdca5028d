// Small kernels that exercise the emulation itself.
#include <gtest/gtest.h>

#include <array>
#include <bit>

#include "device/harness.h"
#include "kernels/gemm.h"

namespace fp8check::device::lanes_test {
namespace {

// In each of two rounds, every thread passes a number to the same lane of the other wave.
struct Exchange {
  static constexpr int kThreads = 64, kLanes = 32;
  using Shared = std::array<int, kThreads>;

  bool waits_to_read, waits_to_write;
  int* wrong;

  void operator()(Shared& shared, int64_t /*block*/, int thread) const {
    for (int round = 0; round < 2; ++round) {
      if (waits_to_write) barrier();
      shared[thread] = round;
      if (waits_to_read) barrier();
      if (shared[thread ^ kLanes] != round) ++*wrong;
    }
  }
};

TEST(Lanes, AMissingBarrierGivesWrongResults) {
  const EmulatedMachine machine = testing::machine_with(exact_stand_in());
  const auto wrong = [&](bool waits_to_read, bool waits_to_write) {
    int count = 0;
    launch(Call({}, &machine), 1, Exchange{waits_to_read, waits_to_write, &count});
    return count;
  };
  EXPECT_EQ(wrong(true, true), 0);
  EXPECT_GT(wrong(false, true), 0);
  EXPECT_GT(wrong(true, false), 0);
}

uint8_t scale_code(int64_t row, int64_t block) { return 120 + (row * 5 + block * 3) % 13; }

// The square of one tile, with scale_code as the scales of its rows.
struct ScaledSquare {
  static constexpr int kThreads = Sums<ScaledMfma>::kThreads, kLanes = ScaledMfma::kLanes;
  using Shared = GemmTiles;

  Matrix codes;
  float* out;

  void operator()(Shared& shared, int64_t block, int thread) const {
    const GemmThread<ScaledMfma> me(block, thread, codes.rows, codes.rows);
    const auto stage_scales = [&](int64_t /*k*/) {
      shared.a.scales[thread / 4][thread % 4] = scale_code(thread / 4, thread % 4);
      shared.b.scales[thread / 4][thread % 4] = scale_code(thread / 4, thread % 4);
    };
    Sums<ScaledMfma> sums;
    me.chain(sums, shared, {codes}, {codes}, 0, codes.columns, stage_scales, true);
    me.for_each([&](int i, int row, int column) { out[row * codes.rows + column] = sums[i]; });
  }
};

TEST(Lanes, ScalesReachTheirBlocksOnGfx950) {
  constexpr int64_t kRows = 35, kK = 128;
  Random random(2);
  Tensor codes = testing::random_tensor(random, Dtype::e4m3fn, {kRows, kK}).contiguous();
  const Matrix matrix{reinterpret_cast<uint8_t*>(codes.data()), Format::e4m3fn, kRows, kK, kK, 1};
  std::vector<float> out(kRows * kRows);
  const EmulatedMachine machine = testing::machine_with(exact_stand_in());
  launch(Call({}, &machine), 1, ScaledSquare{matrix, out.data()});

  std::vector<uint8_t> scales(kRows * 4);
  for (int64_t i = 0; i < kRows * 4; ++i) scales[i] = scale_code(i / 4, i % 4);
  const auto row = [&](int64_t i) {
    return Row{Dtype::e4m3fn, codes.data() + i * kK, &scales[i * 4]};
  };
  for (int64_t i = 0; i < kRows * kRows; ++i) {
    ASSERT_EQ(std::bit_cast<uint32_t>(out[i]),
              dot(exact_stand_in(), row(i / kRows), row(i % kRows), kK, Dtype::f32, 0));
  }
}

}  // namespace
}  // namespace fp8check::device::lanes_test
