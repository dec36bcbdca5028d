#include "ops/gemm/exact.h"

#include <atomic>

#include "fast/gemm.h"
#include "fast/outputs.h"
#include "judge/comparison.h"

namespace fp8check {
namespace {

// The outputs from [row, column] on must be those of the sums times the factor.
void compare(const GemmOutput& output, int64_t row, int64_t column, std::span<const float> sums,
             float factor, Comparison& comparison) {
  const std::vector<int64_t> wrong =
      fast::differences(output.gemm, column, sums, factor, output.codes_at(row, column));
  comparison.add_matches(std::ssize(sums) - std::ssize(wrong));
  for (const int64_t j : wrong) {
    comparison.add(row * output.gemm.n() + column + j,
                   {output_code(output.gemm, column + j, sums[j] * factor)});
  }
}

bool compare_tiles(const GemmOutput& output, Comparison& comparison) {
  std::atomic<bool> exact = true;
  fast::for_each_tile(output.gemm.m(), output.gemm.n(), [&](const fast::Tile& tile) {
    const auto sums = exact ? fast::certified_sums(output.gemm, tile) : std::nullopt;
    if (!sums) {
      exact = false;
      return;
    }
    Comparison part = comparison.part();
    std::vector<float> row(tile.columns);  // an exact sum is an f32
    for (int64_t i = 0; i < tile.rows; ++i) {
      std::copy_n(&(*sums)[i * tile.columns], tile.columns, row.begin());
      compare(output, tile.row + i, tile.column, row, 1, part);
    }
    comparison.merge(part);
  });
  return exact;
}

bool compare_repeats(const GemmOutput& output, const fast::Repeats& repeats,
                     Comparison& comparison) {
  const auto sums = fast::certified_sums(output.gemm, repeats);
  if (!sums) return false;
  fast::spread(repeats, *sums, [&](std::span<const int64_t> rows, std::span<const float> least) {
    Comparison part = comparison.part();
    for (const int64_t row : rows) compare(output, row, 0, least, repeats.a.factor[row], part);
    comparison.merge(part);
  });
  return true;
}

}  // namespace

std::optional<Verdict> judge_if_exact(const GemmOutput& output,
                                      const std::optional<fast::Repeats>& repeats) {
  Comparison comparison("out", output.out);
  if (!(repeats ? compare_repeats(output, *repeats, comparison)
                : compare_tiles(output, comparison))) {
    return std::nullopt;
  }
  if (output.has_non_zero()) comparison.mark_informative();
  return comparison.verdict(Method::exact);
}

}  // namespace fp8check
