// A kernel's output for a Gemm, as the judges read it.
#pragma once

#include <optional>
#include <vector>

#include "fast/parallel.h"
#include "gemm/schedule.h"

namespace fp8check {

struct GemmOutput {
  const Gemm& gemm;
  const Tensor& out;             // [M, N]
  std::vector<Unit> units;       // the arch's for these operands, fastest first; at least one
  std::optional<Unit> demanded;  // by the contract

  // The element at position i of a tile.
  [[nodiscard]] static int64_t row(const fast::Tile& tile, int64_t i) {
    return tile.row + i / tile.columns;
  }
  [[nodiscard]] static int64_t column(const fast::Tile& tile, int64_t i) {
    return tile.column + i % tile.columns;
  }
  [[nodiscard]] int64_t index(const fast::Tile& tile, int64_t i) const {
    return row(tile, i) * gemm.n() + column(tile, i);
  }

  [[nodiscard]] const std::byte* codes_at(int64_t row, int64_t column) const {
    return out.data() + (row * gemm.n() + column) * size_of(out.dtype());
  }
  [[nodiscard]] bool has_non_zero() const {
    for (int64_t i = 0; i < out.size(); ++i) {
      if ((out.code(i) & (format_of(out.dtype()).sign_bit() - 1)) != 0) return true;
    }
    return false;
  }

  // A few small tiles, spread over the output. They tell units apart, and never excuse an element.
  [[nodiscard]] std::vector<fast::Tile> spread_tiles() const {
    constexpr int64_t kRows = 32;
    constexpr int64_t kColumns = 128;
    const int64_t down = ceil_div(gemm.m(), kRows);
    const int64_t across = ceil_div(gemm.n(), kColumns);
    const int64_t count = std::min<int64_t>(down * across, gemm.m() < kRows ? 32 : 8);
    std::vector<fast::Tile> tiles;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = down * across * i / count;
      const int64_t top = place / across * kRows;
      const int64_t left = place % across * kColumns;
      tiles.push_back(
          {top, left, std::min(kRows, gemm.m() - top), std::min(kColumns, gemm.n() - left)});
    }
    return tiles;
  }
};

}  // namespace fp8check
