// Faults of the epilogue.
#include "ops/gemm/faults/parts.h"

namespace fp8check::gemm_fault {
namespace {

void add_rounding_faults(FaultList& list) {
  const Dtype out = list.gemm.contract.out;
  const bool shown = list.gemm.contract.partials == Dtype::f32;
  const auto add = [&](bool applies, FaultKind kind, Text id, Text description,
                       const GemmHooks::Step& step, Needs needs = 0) {
    list.add(applies, kind, id, description, &GemmHooks::total, step, needs);
  };
  const bool free_range = shown && list.site.scales == ScaleKind::any;
  add(
      out != Dtype::f32, output_clamped, "largest", "the output saturates",
      [most = largest(out)](double x) { return std::clamp(x, -most, most); },
      tested_if(free_range, kCertainElements));
  add(
      out != Dtype::f16, output_clamped, "f16", "the output is clamped to f16's range",
      [](double x) { return std::clamp(x, -65504.0, 65504.0); },
      tested_if(free_range, kCertainElements));
  add(
      out == Dtype::f16 || list.site.f32_subnormals, flush_subnormal, "out",
      "subnormal outputs are stored as zero",
      [least = pow2(format_of(out).min_exponent())](double x) {
        return std::abs(x) < least ? 0 : x;
      },
      tested_if(free_range || out != Dtype::f16, kCertainElements));
  add(
      true, nan_dropped, "out", "NaN is stored as zero",
      [](double x) { return std::isnan(x) ? 0 : x; }, kCertainElements);
  const auto add_mode = [&](FaultKind kind, Text id, Text description, Rounding rounding) {
    list.add(shown && out != Dtype::f32, kind, id, description,
             [rounding](GemmKernel& kernel) { kernel.rounding = rounding; });
  };
  add_mode(ties_away, "out", "the output's ties go away from zero", Rounding::nearest_away);
  add_mode(truncation, "out", "the output is truncated", Rounding::toward_zero);
  add(shown && out != Dtype::f16, double_round, "f16", "the output passes through f16",
      [](double x) { return round_to(Dtype::f16, x); });
  add(shown && out != Dtype::bf16, double_round, "bf16", "the output passes through bf16",
      [](double x) { return round_to(Dtype::bf16, x); });
  add(shown && out != Dtype::f16, double_round, "11-bits", "the output is first rounded to 11 bits",
      [](double x) { return with_bits(x, 11); });
}

void add_bias_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  if (site.bias.empty()) return;
  const auto add = [&](bool applies, Text id, Text description,
                       const decltype(GemmHooks::bias)& bias) {
    list.add(applies, bias_misplaced, id, description, &GemmHooks::bias, bias);
  };
  add(site.n() >= 32, "marlin", "the bias is in Marlin's order within each 32 channels",
      [](const Gemm& gemm, int64_t /*row*/, int64_t column) {
        const int64_t other =
            column / 32 * 32 + column % 32 / 8 * 2 + column % 8 / 2 * 8 + column % 2;
        return gemm.bias[other < gemm.n() ? other : column];
      });
  add(list.site.scales != ScaleKind::none && site.a.groups == 1, "scaled",
      "the bias is added before the scales", [](const Gemm& gemm, int64_t row, int64_t column) {
        return gemm.bias[column] * gemm.a.scale(row, 0) * gemm.b.scale(column, 0);
      });
  add(true, "missing", "the bias is left out", [](const auto&...) { return 0; });
  add(true, "twice", "each of two slices adds the bias",
      [](const Gemm& gemm, int64_t /*row*/, int64_t column) { return 2 * gemm.bias[column]; });
  list.add(site.contract.out != Dtype::f32 && site.contract.partials == Dtype::f32, bias_misplaced,
           "rounding",
           site.contract.bias_after_round ? "the bias is added before the sum is rounded"
                                          : "the bias is added after the sum is rounded",
           &GemmHooks::other_bias_add, true);
}

}  // namespace

void add_output_faults(FaultList& list) {
  add_rounding_faults(list);
  add_bias_faults(list);
}

}  // namespace fp8check::gemm_fault
