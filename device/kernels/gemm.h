// What the matrix products share: a block's place in the output, and its walk along K.
#pragma once

#include "kernels/launch.h"

namespace fp8check::device {

// Codes, [rows, K].
struct Operand {
  Matrix codes;
  bool preshuffled = false;  // one-byte codes in 16 x 16 squares

  [[nodiscard]] FP8CHECK_DEVICE const uint8_t* at(int64_t row, int64_t k) const {
    if (!preshuffled) return codes.at(row, k);
    const int64_t place = k / 16 * 256 + row % 16 * 16 + k % 16;  // in this band of 16 rows
    return codes.at(row - row % 16 + place / codes.columns, place % codes.columns);
  }

  // Copies the chunk that starts at (row, k), which ends early at `end`.
  FP8CHECK_DEVICE void fetch(uint8_t* chunk, int64_t row, int64_t k, int64_t end) const {
    const int size = bytes_in(codes.format);
    const auto bytes = static_cast<int>(least((end - k) * size, kChunk));
    const uint8_t* from = at(row, k);
    if (bytes == kChunk && codes.column_stride == size) {
      copy<kChunk>(chunk, from);
    } else {
      for (int i = 0; i < bytes; ++i) chunk[i] = from[i / size * codes.column_stride + i % size];
    }
  }

  // Fills the tile with [begin, end) of the rows from `first`, and with zeros.
  FP8CHECK_DEVICE void stage(Tile& tile, int64_t first, int64_t begin, int64_t end, int thread,
                             int threads) const {
    constexpr int kChunks = kTileBytes / kChunk;
    const int per_chunk = kChunk / bytes_in(codes.format);
    for (int i = thread; i < kTileRows * kChunks; i += threads) {
      const int row = i / kChunks;
      const int64_t k = begin + int64_t{i % kChunks} * per_chunk;
      uint8_t* chunk = tile.bytes + Tile::offset(row, i % kChunks * kChunk);
      const Registers<kChunk / 4> zeros{};
      copy<kChunk>(chunk, &zeros);
      if (first + row < codes.rows && k < end) fetch(chunk, first + row, k, end);
    }
  }
};

// The blocks that cover `layers` outputs of m x n. A layer is a batch or a slice of K.
inline int64_t gemm_blocks(int64_t layers, int64_t m, int64_t n) {
  return layers * pieces(m, kTileRows) * pieces(n, kTileRows);
}

struct GemmTiles {
  Tile a, b;
};

// One thread of one such block.
template <class Instruction>
struct GemmThread {
  static constexpr int kThreads = Sums<Instruction>::kThreads;

  int thread;
  int64_t layer, row, column;  // where the block's outputs start
  Extent extent;

  FP8CHECK_DEVICE GemmThread(int64_t block, int index, int64_t m, int64_t n) : thread(index) {
    const int64_t down = (m + kTileRows - 1) / kTileRows;
    const int64_t across = (n + kTileRows - 1) / kTileRows;
    layer = block / (down * across);
    row = block / across % down * kTileRows;
    column = block % across * kTileRows;
    extent = {static_cast<int>(least(m - row, kTileRows)),
              static_cast<int>(least(n - column, kTileRows)), 0};
  }

  // Calls visit(i, row, column) for each of the thread's sums, by its place in the block.
  template <class Visit>
  FP8CHECK_DEVICE void for_each(Visit visit) const {
    Sums<Instruction>::for_each(thread, extent, visit);
  }

  // Continues the sums' chains over [begin, end) of K. Before each tile is multiplied,
  // stage_more(k) may write shared memory, which stays valid until the next tile or call.
  template <class Sum, class StageMore>
  FP8CHECK_DEVICE void chain(Sums<Instruction, Sum>& sums, GemmTiles& tiles, const Operand& a,
                             const Operand& b, int64_t begin, int64_t end, StageMore stage_more,
                             bool scaled = false) const {
    const int size = bytes_in(a.codes.format);
    for (int64_t k = begin; k < end; k += kTileBytes / size) {
      barrier();  // everyone is done with the last tile
      a.stage(tiles.a, row, k, end, thread, kThreads);
      b.stage(tiles.b, column, k, end, thread, kThreads);
      stage_more(k);
      barrier();
      const auto bytes = static_cast<int>(least((end - k) * size, kTileBytes));
      sums.multiply(thread, {a.codes.format, b.codes.format, scaled}, tiles.a, tiles.b,
                    {extent.rows, extent.columns, bytes});
    }
  }
};

}  // namespace fp8check::device
