// What an FP8 output needs: sums within its range, and probes of its cast and its result scale.
#include "gemm/bound.h"
#include "ops/gemm/probes/parts.h"

namespace fp8check {
namespace gemm_probes {
namespace {

// Each output is a product of two small integers. In three cases they lie around the least
// subnormal, over all the subnormals, and on both sides of the largest value.
void fp8_output_range(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const auto picker = setting.m > setting.n ? kA : kB;
  for (const auto operand : {kA, kB}) {
    for_each_line(gemm.*operand, random, [&](const Line& line, Random& own) {
      const int64_t picked = own.below(gemm.k());
      // In the last case, the first rows have the largest products, with either sign.
      const bool is_largest = setting.case_index == 2 && line.row < 2;
      const double sign = is_largest ? (operand == picker && line.row == 1 ? -1 : 1) : own.sign();
      for (int64_t k = 0; k < gemm.k(); ++k) {
        if (operand == picker && k != picked) continue;
        line.set(k, sign * (is_largest ? 15 : own.between(1, 15)));
      }
    });
  }
  const Dtype out = gemm.contract.out;
  const double least = ulp_at(out, 0);
  const std::array factors{least / 32, least / 4, pow2(exponent_of(largest(out)) - 6)};
  gemm.result_scale = static_cast<float>(factors[setting.case_index]);
}

// Each output is the result scale, which lies on or beside a tie. A quotient is not exact, so there
// it lies a little to one side.
void result_scale_ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  pick_scales(gemm, setting.m > setting.n ? kA : kB, 0, random);
  const bool divides = gemm.contract.divides;
  const float tie =
      scale_with(near_tie(gemm.contract, 23, divides ? 0 : setting.case_index, random));
  const double aside =
      (setting.case_index % 2 == 0 ? 1 : -1) * pow2(setting.case_index < 2 ? -11 : -15);
  gemm.result_scale = static_cast<float>(divides ? tie * (1 + aside) : tie);
}

// A power of two that puts all but the largest eighth of the sums under an eighth of the range.
double factor_from_sums(const Gemm& gemm, Random& random) {
  constexpr int kSampled = 32;
  constexpr int kMostExponent = 60;
  std::vector<double> sizes;
  for (int i = 0; i < kSampled; ++i) {
    const int64_t row = random.below(gemm.m());
    const int64_t column = random.below(gemm.n());
    // A batch shares one bias.
    BlockTotals totals;
    for (int64_t k = 0; k < gemm.k(); k += gemm.block()) totals.add(block_at(gemm, row, column, k));
    const double bias = gemm.bias.empty() ? 0 : gemm.bias[column % std::ssize(gemm.bias)];
    if (std::isnormal(totals.sum + bias)) sizes.push_back(std::abs(totals.sum + bias));
  }
  if (sizes.empty()) return 1;
  std::ranges::sort(sizes);
  const int exponent =
      exponent_of(largest(gemm.contract.out)) - 3 - exponent_of(sizes[sizes.size() * 7 / 8]);
  return pow2(std::clamp(exponent, -kMostExponent, kMostExponent));
}

}  // namespace

void add_fp8_output_probes(const ProbeSetting& setting, ProbeList& list) {
  if (!is_fp8(setting.contract.out)) return;
  list.add(true, "output-range", fp8_output_range, 3, 3);
  list.add(setting.result_scale && setting.contract.partials == Dtype::f32, "result-scale",
           result_scale_ties, 4, 4);
}

}  // namespace gemm_probes

void fit_to_fp8_output(Gemm& gemm, const GemmStorage& stored, Data data, Random random) {
  constexpr uint64_t kOutputStream = 1 << 29;  // of random numbers, which no probe draws from
  if (!is_fp8(gemm.contract.out) || gemm.m() * gemm.n() == 0) return;
  random = random.fork(kOutputStream);
  double factor =
      gemm.result_scale ? *gemm.result_scale : gemm_probes::factor_from_sums(gemm, random);
  if (stored.result_scale) {
    if (data == Data::realistic) factor *= 1 + random.uniform();
    gemm.result_scale = static_cast<float>(gemm.contract.divides ? 1 / factor : factor);
    return;
  }
  gemm.result_scale.reset();
  for (float& bias : gemm.bias) bias *= static_cast<float>(factor);
  if (stored.blocks.kind != ScaleKind::none) {
    for (float& scale : gemm.a.scales) scale *= static_cast<float>(factor);
    return;
  }
  Tensor& codes = gemm.a.codes;
  for (int64_t i = 0; i < codes.size(); ++i) codes.set_value(i, codes.value(i) * factor);
}

}  // namespace fp8check
