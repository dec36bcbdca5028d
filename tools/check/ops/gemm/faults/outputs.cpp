// Faults of the epilogue.
#include "ops/gemm/faults/parts.h"

namespace fp8check::gemm_fault {
namespace {

void add_rounding_faults(FaultList& list) {
  const Dtype out = list.gemm.contract.out;
  const bool shown = list.gemm.contract.partials == Dtype::f32;
  const auto add = [&](bool applies, const char* kind, const char* how, const GemmHooks::Step& step,
                       Use use = Use::anywhere) {
    list.add(
        applies, kind, how, [step](GemmKernel& kernel) { kernel.hooks.total = step; }, use);
  };
  const bool free_range = shown && list.site.scales == ScaleKind::any;
  add(
      out != Dtype::f32, "output-clamped", "the output saturates",
      [most = largest(out)](double x) { return std::clamp(x, -most, most); },
      tested_if(free_range, Use::whole));
  add(
      out != Dtype::f16, "output-clamped", "the output is clamped to f16's range",
      [](double x) { return std::clamp(x, -65504.0, 65504.0); }, tested_if(free_range, Use::whole));
  add(
      out == Dtype::f16 || list.site.f32_subnormals, "flush-subnormal",
      "subnormal outputs are stored as zero",
      [least = pow2(format_of(out).min_exponent())](double x) {
        return std::abs(x) < least ? 0 : x;
      },
      tested_if(free_range || out != Dtype::f16, Use::whole));
  add(
      true, "nan-dropped", "NaN is stored as zero", [](double x) { return std::isnan(x) ? 0 : x; },
      Use::whole);
  const auto add_mode = [&](const char* kind, const char* how, Rounding rounding) {
    list.add(shown && out != Dtype::f32, kind, how,
             [rounding](GemmKernel& kernel) { kernel.rounding = rounding; });
  };
  add_mode("ties-away", "the output's ties go away from zero", Rounding::nearest_away);
  add_mode("truncation", "the output is truncated", Rounding::toward_zero);
  add(shown && out != Dtype::f16, "double-round", "the output passes through f16",
      [](double x) { return round_to(Dtype::f16, x); });
  add(shown && out != Dtype::bf16, "double-round", "the output passes through bf16",
      [](double x) { return round_to(Dtype::bf16, x); });
  add(shown && out != Dtype::f16, "double-round", "the output is first rounded to 11 bits",
      [](double x) { return with_bits(x, 11); });
}

void add_bias_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  if (site.bias.empty()) return;
  const auto add = [&](bool applies, const char* how, const decltype(GemmHooks::bias)& bias) {
    list.add(applies, "bias-misplaced", how,
             [bias](GemmKernel& kernel) { kernel.hooks.bias = bias; });
  };
  add(site.n() >= 32, "the bias is in Marlin's order within each 32 channels",
      [](const Gemm& gemm, int64_t /*row*/, int64_t column) {
        const int64_t other =
            column / 32 * 32 + column % 32 / 8 * 2 + column % 8 / 2 * 8 + column % 2;
        return gemm.bias[other < gemm.n() ? other : column];
      });
  add(list.site.scales != ScaleKind::none && site.a.groups == 1,
      "the bias is added before the scales", [](const Gemm& gemm, int64_t row, int64_t column) {
        return gemm.bias[column] * gemm.a.scale(row, 0) * gemm.b.scale(column, 0);
      });
  add(true, "the bias is left out", [](const auto&...) { return 0; });
  add(true, "each of two slices adds the bias",
      [](const Gemm& gemm, int64_t /*row*/, int64_t column) { return 2 * gemm.bias[column]; });
  list.add(site.contract.out != Dtype::f32 && site.contract.partials == Dtype::f32,
           "bias-misplaced",
           site.contract.bias_after_round ? "the bias is added before the sum is rounded"
                                          : "the bias is added after the sum is rounded",
           [](GemmKernel& kernel) { kernel.hooks.other_bias_add = true; });
}

}  // namespace

void add_output_faults(FaultList& list) {
  add_rounding_faults(list);
  add_bias_faults(list);
}

}  // namespace fp8check::gemm_fault
