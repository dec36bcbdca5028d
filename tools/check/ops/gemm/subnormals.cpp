#include "ops/gemm/subnormals.h"

#include <cfloat>

#include "fast/gemm.h"
#include "judge/comparison.h"

namespace fp8check {

bool keeps_f32_subnormals(const Case& contract) {
  const auto key = contract.keys.find(kSubnormalsKey);
  return key != contract.keys.end() && key->second == "kept";
}

Verdict judge_subnormals(const GemmOutput& output) {
  const Gemm& gemm = output.gemm;
  const auto allowed = [&](int64_t row, int64_t column) {
    BlockTotals totals;
    for (int64_t k = 0; k < gemm.k(); k += gemm.block()) totals.add(block_at(gemm, row, column, k));
    totals.underflow *= 0x1p-24;  // a flush loses up to 2^-126, and a gradual underflow 2^-150
    const Estimate near = Estimator(gemm).finish(totals, column);
    const auto code = [&](double x) { return output_code(gemm, column, near.sum + x); };
    return AllowedCodes{code(0), code(-near.narrow), code(near.narrow)};
  };
  Comparison comparison("out", output.out);
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    Comparison part = comparison.part();
    const std::vector<Estimate> estimates = fast::estimate(gemm, tile);
    for (int64_t i = 0; i < tile.size(); ++i) {
      const double size = std::abs(estimates[i].sum);
      if (size > 0 && size < FLT_MIN && std::isfinite(estimates[i].narrow)) {
        const AllowedCodes codes = allowed(GemmOutput::row(tile, i), GemmOutput::column(tile, i));
        part.add(output.index(tile, i), codes);
        part.note_limit(codes);
      } else {
        part.add_matches(1);
      }
    }
    comparison.merge(part);
  });
  return comparison.verdict(Method::bound);
}

}  // namespace fp8check
