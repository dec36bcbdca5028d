#include "fast/gemm.h"

namespace fp8check::fast {
namespace {

template <class Function>
auto each(const Tile& tile, Function function) {
  std::vector<decltype(function(0, 0))> results;
  for (int64_t i = 0; i < tile.size(); ++i) {
    results.push_back(function(tile.row + i / tile.columns, tile.column + i % tile.columns));
  }
  return results;
}

}  // namespace

std::vector<float> replay(const Gemm& gemm, const Schedule& schedule, const Tile& tile) {
  return each(tile, [&](int64_t i, int64_t j) { return fp8check::replay(gemm, schedule, i, j); });
}

std::vector<Estimate> estimate(const Gemm& gemm, const Tile& tile) {
  return each(tile, [&](int64_t i, int64_t j) { return fp8check::estimate(gemm, i, j); });
}

std::optional<std::vector<double>> certified_sums(const Gemm& gemm, const Tile& tile) {
  std::vector<double> sums;
  for (int64_t i = 0; i < tile.size(); ++i) {
    const int64_t row = tile.row + i / tile.columns;
    const int64_t column = tile.column + i % tile.columns;
    if (!is_exact(gemm, row, column)) return std::nullopt;
    sums.push_back(fp8check::estimate(gemm, row, column).sum);
  }
  return sums;
}

}  // namespace fp8check::fast
