// Computing and judging a GEMM's output.
#include "ops/gemm/answers.h"

#include <fmt/format.h>

#include <cmath>

#include "contract.h"
#include "fast/gemm.h"
#include "ops/gemm/family.h"
#include "ops/gemm/gemm_operation.h"
#include "ops/gemm/judge.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// Sums whose output codes are the correctly rounded ones.
std::vector<double> decisive_sums(const Gemm& gemm, const fast::Tile& tile) {
  if (auto certified = fast::certified_sums(gemm, tile)) return *certified;
  std::vector<double> sums;
  for (const Estimate& near : fast::estimate(gemm, tile)) {
    const int64_t column = GemmOutput::column(tile, std::ssize(sums));
    const bool decides = std::isfinite(near.sum + near.error) &&
                         output_code(gemm, column, near.sum - near.error) ==
                             output_code(gemm, column, near.sum + near.error);
    const int64_t row = GemmOutput::row(tile, std::ssize(sums));
    sums.push_back(decides ? near.sum : exact_sum(gemm, row, column));
  }
  return sums;
}

}  // namespace

std::string compute_gemm(const Gemm& gemm, const Unit& unit, Tensor& out) {
  const bool assumed = unit.evidence == Evidence::assumed;
  const Schedule schedule = default_schedule(gemm, unit);
  fast::for_each_tile(gemm.m(), gemm.n(), [&](const fast::Tile& tile) {
    const auto store = [&](const auto& sums) {
      for (int64_t i = 0; i < tile.size(); ++i) {
        const int64_t column = GemmOutput::column(tile, i);
        const double sum = std::isnan(sums[i]) ? NAN : sums[i];  // one NaN, on every CPU
        out.set_code(GemmOutput::row(tile, i) * gemm.n() + column, output_code(gemm, column, sum));
      }
    };
    assumed ? store(decisive_sums(gemm, tile)) : store(fast::replay(gemm, schedule, tile));
  });
  if (assumed) return "the correctly rounded exact value, since the unit's arithmetic is assumed";
  return fmt::format("{} ({})", describe(gemm, schedule), name_of(unit.evidence));
}

bool gemm_agrees_with_oracle(const Gemm& gemm, const Unit& unit, const Tensor& out) {
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t row = i / gemm.n();
    const int64_t column = i % gemm.n();
    if (ulp_distance(out.dtype(), out.code(i), oracle::gemm_output(gemm, row, column)) == 0)
      continue;
    if (unit.evidence == Evidence::assumed) return false;
    const Estimate limits = estimate(gemm, row, column);
    const double limit = is_narrow(unit) ? limits.narrow : limits.wide;
    const double rounding = ulp_at(out.dtype(), out.value(i)) / 2;
    if (!oracle::within(gemm, row, column, out.value(i), limit + rounding)) return false;
  }
  return true;
}

std::string GemmOperation::reference(Case& filled) const {
  return compute_gemm(load(filled), default_unit(filled), filled.tensors.at("out"));
}

Verdict GemmOperation::judge(const Case& judged) const {
  std::vector<Unit> units = units_of(judged);
  if (units.empty()) units.push_back(default_unit(judged));
  return judge_gemm({load(judged), judged.tensors.at("out"), units, demanded_unit(judged)});
}

bool GemmOperation::agrees_with_oracle(const Case& computed) const {
  return gemm_agrees_with_oracle(load(computed), default_unit(computed),
                                 computed.tensors.at("out"));
}

}  // namespace fp8check
