// Operands in shared memory, and what the arch headers have in common.
//
// An instruction is a struct. It multiplies 16 rows by kColumns over kBytes of K, for each wave:
//   kUnit, kLanes, kColumns, kBytes, kSums   kSums is the number of results that a lane holds
//   load_a, load_b                           a lane's operand registers
//   row_of, column_of                        where a lane's results belong
//   issue                                    the instruction, for float or int32_t sums; GPU only
#pragma once

#include "arch/convert.h"

namespace fp8check::device {

constexpr int kTileRows = 64;
constexpr int kTileBytes = 128;  // along K
constexpr int kWaveRows = 16;
constexpr int kChunk = 16;  // bytes that stay together

// Blocks of 8 rows by one chunk, which is how wgmma reads them.
struct alignas(128) Tile {
  static constexpr int kNextChunk = 8 * kChunk;
  static constexpr int kNextRows = 8 * kTileBytes;

  uint8_t bytes[kTileRows * kTileBytes];
  uint8_t scales[kTileRows][kTileBytes / 32];  // e8m0, for an instruction that applies them

  FP8CHECK_DEVICE static int offset(unsigned row, unsigned byte) {
    return static_cast<int>(row / 8 * kNextRows + byte / kChunk * kNextChunk + row % 8 * kChunk +
                            byte % kChunk);
  }
  [[nodiscard]] FP8CHECK_DEVICE const uint8_t* at(int row, int byte) const {
    return bytes + offset(row, byte);
  }
};

struct Operands {
  Format a, b;
  bool scaled = false;  // by Tile::scales; only ScaledMfma can

  // Bit 1 is set if a is e5m2, and bit 0 if b is.
  [[nodiscard]] FP8CHECK_DEVICE int e5m2_mask() const {
    return (a == Format::e5m2 || a == Format::e5m2fnuz ? 2 : 0) |
           (b == Format::e5m2 || b == Format::e5m2fnuz ? 1 : 0);
  }
};

template <int kWords>
struct Registers {
  uint32_t words[kWords];
};

// AMD's operands: each 16 lanes hold 16 rows, and take turns at runs of kRun bytes.
template <int kLanes, int kBytes, int kRun>
FP8CHECK_DEVICE Registers<kBytes * 4 / kLanes> load_runs(const Tile& tile, int row, int byte,
                                                         int lane) {
  constexpr int kTurn = kLanes / 16 * kRun;
  Registers<kBytes * 4 / kLanes> registers;
  FP8CHECK_UNROLL
  for (int run = 0; run < kBytes / kTurn; ++run) {
    copy<kRun>(&registers.words[run * kRun / 4],
               tile.at(row + lane % 16, byte + run * kTurn + lane / 16 * kRun));
  }
  return registers;
}

#if defined(__HIP__)
template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
#endif

}  // namespace fp8check::device
