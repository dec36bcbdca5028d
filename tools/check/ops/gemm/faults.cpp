// The list of a GEMM's faults, and those of its arithmetic: covering K, the precision of the sums,
// and the epilogue.
#include "ops/gemm/faults/parts.h"
#include "ops/gemm/lone_products.h"

namespace fp8check {
namespace gemm_fault {
namespace {

using Runs = std::function<std::vector<KRun>(const Gemm&)>;

// `count` slices that start `step` apart, and have this length.
std::vector<KRun> slices(const Gemm& gemm, int64_t count, int64_t step, int64_t length) {
  std::vector<KRun> runs;
  for (int64_t begin = 0; begin < count * step; begin += step) {
    const std::vector<KRun> slice = slice_of(gemm, begin, std::min(begin + length, gemm.k()));
    runs.insert(runs.end(), slice.begin(), slice.end());
  }
  return runs;
}

void add_cover_faults(FaultList& list) {
  const int64_t k = list.gemm.k();
  const auto add = [&](bool applies, const FaultInfo& fault, const Runs& runs) {
    list.add(applies, fault, &GemmHooks::runs, runs);
  };
  for (const int64_t tile : {256, 128, 64, 32, 16, 512}) {
    add(k % tile != 0 && k > tile,
        {k_tail_dropped, fmt::format("past-{}", tile),
         fmt::format("the part of K after the last whole tile of {} is left out", tile),
         tested_if(tile == 256 || tile == 16)},
        [=](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() / tile * tile); });
    add(k % tile == 0 && k > tile,
        {k_tail_dropped, fmt::format("tile-{}", tile),
         fmt::format("the last tile of {} is left out", tile), tested_if(tile == 32)},
        [=](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() - tile); });
    add(k % tile != 0 && tile <= 128 && list.gemm.m() > 1,
        {padding_consumed, fmt::format("tile-{}", tile),
         fmt::format("the last tile of {} runs on into the next row", tile), tested_if(tile == 64)},
        [=](const Gemm& gemm) { return slice_of(gemm, 0, round_up(gemm.k(), tile)); });
  }
  add(k > 1, {k_tail_dropped, "last", "the last k is left out"},
      [](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() - 1); });
  for (const int64_t splits : {2, 3, 4, 8, 16}) {
    add(k % splits != 0 && k > splits,
        {k_tail_dropped, fmt::format("slices-{}", splits),
         fmt::format("the remainder of K over {} split-K slices is left out", splits),
         kDiagnosisOnly},
        [=](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() / splits * splits); });
    for (const int64_t tile : {128, 64, 32}) {
      add(ceil_div(k, splits) % tile != 0 && k > splits,
          {splitk_overlap, fmt::format("{}x{}", splits, tile),
           fmt::format("each of {} split-K slices reads whole tiles of {}", splits, tile),
           tested_if(splits * tile == 256 && tile > 32)},
          [=](const Gemm& gemm) {
            const int64_t step = ceil_div(gemm.k(), splits);
            return slices(gemm, splits, step, round_up(step, tile));
          });
    }
  }
  list.add(k > kPromotion && list.gemm.a.groups > 1,
           {stale_accumulator, "unit",
            "the tensor core's accumulator is not cleared between blocks of K"},
           [](GemmKernel& kernel) {
             kernel.hooks.runs = [](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k()); };
             kernel.hooks.stale_unit = true;
           });
}

// What these faults give depends on the order of the sums, so they fix it.
void in_order(GemmKernel& kernel, int64_t run) {
  kernel.uneven = false;
  kernel.order = GemmKernel::Order::ascending;
  kernel.bias_first = false;
  kernel.run_length = run;
  kernel.splits = 1;
  kernel.rounds_alike = false;
  kernel.result = GemmKernel::Result::last;
}

void add_precision_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  const GemmContract& contract = site.contract;
  if (contract.partials != Dtype::f32) return;
  const bool floats = !is_integer(site.a.codes.dtype());
  for (const Dtype partials : {Dtype::bf16, Dtype::f16}) {
    for (const int64_t splits : {2, 3, 4, 8, 16}) {
      list.add(site.k() > kCut * (splits - 1),
               {splitk_narrow_partials, fmt::format("{}.{}", name_of(partials), splits),
                fmt::format("{} split-K slices are added in {}", splits, name_of(partials)),
                tested_if(splits == (partials == Dtype::bf16 ? 2 : 3))},
               [=](GemmKernel& kernel) {
                 in_order(kernel, kPromotion);
                 kernel.splits = splits;
                 kernel.partials = partials;
               });
    }
  }
  const auto add_rounding = [&](bool applies, FaultKind kind, const std::string& id,
                                const std::string& description, GemmHooks::Step GemmHooks::*step,
                                const GemmHooks::Step& round) {
    for (const int64_t run : {kPromotion, kCut}) {
      list.add(applies && (run == kPromotion || run < site.block()),
               {kind, fmt::format("{}.{}", id, run),
                fmt::format("{}, every {} of K", description, std::min(run, site.block())),
                tested_if(run == kPromotion)},
               [=](GemmKernel& kernel) {
                 in_order(kernel, run);
                 kernel.hooks.*step = round;
               });
    }
  };
  const bool several = site.k() > site.block();
  const FaultKind narrow = narrow_accumulator;
  for (const Dtype dtype : {Dtype::bf16, Dtype::f16}) {
    const auto round = [dtype](double x) { return round_to(dtype, x); };
    add_rounding(several, narrow, fmt::format("sum-{}", name_of(dtype)),
                 fmt::format("the running sum is rounded to {}", name_of(dtype)),
                 &GemmHooks::running_sum, round);
    add_rounding(several || list.site.scales == ScaleKind::any, narrow,
                 fmt::format("run-{}", name_of(dtype)),
                 fmt::format("the tensor core's result is rounded to {}", name_of(dtype)),
                 &GemmHooks::run_sum, round);
  }
  add_rounding(several && floats, narrow, "run-cut-13",
               "the tensor core's result is cut to 13 significant bits", &GemmHooks::run_sum,
               [](double x) { return with_bits(x, kUnitBits - 1, true); });
  const bool long_sum =
      contract.promoted && floats && site.k() > (site.a.groups > 1 ? 2 : 4) * site.block();
  add_rounding(long_sum, narrow, "sum-cut-23", "the running sum is cut to 23 bits",
               &GemmHooks::running_sum, [](double x) { return with_bits(x, 23, true); });
  add_rounding(long_sum && site.a.groups > 1, no_promotion, "sum-cut-14",
               "the running sum is cut to 14 bits", &GemmHooks::running_sum,
               [](double x) { return with_bits(x, kUnitBits, true); });
  list.add(floats, {narrow, "unit", "the tensor core's accumulator keeps only 13 significant bits"},
           [](GemmKernel& kernel) {
             in_order(kernel, kPromotion);
             kernel.unit = too_narrow_unit();
           });
  for (const int64_t run : {int64_t{1} << 31, 2 * kPromotion}) {
    list.add(
        long_sum && site.a.groups == 1 && is_fp8(site.a.codes.dtype()),
        {no_promotion, run == 2 * kPromotion ? "every-256" : "never",
         run > site.k()
             ? "the sum stays in the tensor core's low-precision accumulator for all of K"
             : "the tensor core's low-precision accumulator is added to f32 only every 256 of K"},
        [run](GemmKernel& kernel) {
          in_order(kernel, run);
          kernel.unit = narrow_stand_in();
        });
  }
}

void add_result_scale_faults(FaultList& list) {
  if (!list.site.result_scale) return;
  const auto add = [&](const FaultInfo& fault, const GemmHooks::Step& change) {
    list.add(true, fault, &GemmHooks::result_scale, change);
  };
  add({scale_ignored, "result", "the result scale counts as 1"}, [](double) { return 1; });
  add({scale_inverted, "result",
       list.gemm.contract.divides ? "the sum is multiplied by the result scale"
                                  : "the sum is divided by the result scale"},
      [](double s) { return 1 / s; });
  add({scale_rounded_late, "result", "the result scale is cut to a power of two"},
      [](double s) { return with_bits(s, 1, true); });
  for (const int bits : {8, 11}) {
    add({scale_precision, fmt::format("result-{}", bits),
         fmt::format("the result scale is rounded to {} bits", bits)},
        [bits](double s) { return with_bits(s, bits); });
  }
  list.add(!list.gemm.bias.empty(),
           {bias_misplaced, "result", "the bias is added after the result scale"},
           &GemmHooks::bias_unscaled, true);
}

// An FP8 output can have any fault of a cast, but for the sign of a zero, which is not judged.
void add_fp8_output_faults(FaultList& list) {
  const GemmContract& contract = list.gemm.contract;
  for (const Fault<Cast>& fault : cast_faults(contract.out)) {
    if (contract.truncates() || fault.kind == zero_sign_lost) continue;
    if (fault.kind == no_saturate && !contract.saturates()) continue;
    FaultInfo own = fault;
    own.id += ".out";
    own.description = "in the cast of the output, " + fault.description;
    own.needs = kCertainElements;
    list.add(true, own, &GemmHooks::cast, fault.applied_to({}));
  }
  list.add(!contract.saturates() && !contract.truncates(),
           {output_clamped, "largest", "the output saturates", kCertainElements}, &GemmHooks::total,
           [most = largest(contract.out)](double x) { return std::clamp(x, -most, most); });
}

// Narrow partials show the output's rounding only in sums of one product, by their scales.
bool shows_rounding(const GemmSite& site) {
  const GemmContract& contract = site.gemm.contract;
  if (contract.partials == Dtype::f32) return contract.out != Dtype::f32;
  return has_slices_like_output(contract) && site.scales == ScaleKind::any;
}

// Faults against out_rounding=toward-zero.
void add_truncation_faults(FaultList& list) {
  const GemmContract& contract = list.gemm.contract;
  if (!contract.truncates() || !shows_rounding(list.site)) return;
  const auto add = [&](const char* id, const char* description, Rounding rounding) {
    list.add(true, {not_truncated, id, description},
             [rounding](GemmKernel& kernel) { kernel.rounding = rounding; });
  };
  add("nearest", "the output is rounded to nearest even", Rounding::nearest_even);
  add("ties-away", "the output is rounded to nearest, with ties away", Rounding::nearest_away);
  add("down", "the output is rounded toward minus infinity", Rounding::down);
  list.add(contract.out == Dtype::f16 && contract.partials == Dtype::f32,
           {no_saturate, "truncated", "a finite sum overflows to Inf, where truncation gives 65504",
            tested_if(list.site.scales == ScaleKind::any, kCertainElements)},
           &GemmHooks::total, [](double x) { return std::abs(x) >= 0x1p16 ? x * INFINITY : x; });
}

void add_rounding_faults(FaultList& list) {
  const Dtype out = list.gemm.contract.out;
  const bool truncates = list.gemm.contract.truncates();
  const bool shown = list.gemm.contract.partials == Dtype::f32;
  const auto add = [&](bool applies, const FaultInfo& fault, const GemmHooks::Step& step) {
    list.add(applies, fault, &GemmHooks::total, step);
  };
  const FaultInfo nan_stored{nan_dropped, "out", "NaN is stored as zero", kCertainElements};
  const auto without_nan = [](double x) { return std::isnan(x) ? 0 : x; };
  if (is_fp8(out)) {
    add(true, nan_stored, without_nan);
    return add_fp8_output_faults(list);
  }
  const bool free_range = shown && list.site.scales == ScaleKind::any;
  add(out != Dtype::f32 && !truncates,
      {output_clamped, "largest", "the output saturates", tested_if(free_range, kCertainElements)},
      [most = largest(out)](double x) { return std::clamp(x, -most, most); });
  add(out != Dtype::f16,
      {output_clamped, "f16", "the output is clamped to f16's range",
       tested_if(free_range, kCertainElements)},
      [](double x) { return std::clamp(x, -65504.0, 65504.0); });
  add(out == Dtype::f16 || list.site.f32_subnormals,
      {flush_subnormal, "out", "subnormal outputs are stored as zero",
       tested_if(free_range || out != Dtype::f16, kCertainElements)},
      [out](double x) { return flushed(out, x); });
  add(true, nan_stored, without_nan);
  const bool rounds = shows_rounding(list.site) && !truncates;
  list.add(rounds, {ties_away, "out", "the output's ties go away from zero"},
           [](GemmKernel& kernel) { kernel.rounding = Rounding::nearest_away; });
  list.add(rounds, {truncation, "out", "the output is truncated"},
           [](GemmKernel& kernel) { kernel.rounding = Rounding::toward_zero; });
  add(shown && out != Dtype::f16, {double_round, "f16", "the output passes through f16"},
      [](double x) { return round_to(Dtype::f16, x); });
  add(shown && out != Dtype::bf16, {double_round, "bf16", "the output passes through bf16"},
      [](double x) { return round_to(Dtype::bf16, x); });
  add(shown && out != Dtype::f16,
      {double_round, "11-bits", "the output is first rounded to 11 bits"},
      [](double x) { return with_bits(x, 11); });
}

void add_bias_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  if (site.bias.empty()) return;
  const auto add = [&](bool applies, const char* id, const char* description,
                       const decltype(GemmHooks::bias)& bias) {
    list.add(applies, {bias_misplaced, id, description}, &GemmHooks::bias, bias);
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
  add(true, "twice", "each of two split-K slices adds the bias",
      [](const Gemm& gemm, int64_t /*row*/, int64_t column) { return 2 * gemm.bias[column]; });
  list.add(is_half(site.contract.out) && site.contract.partials == Dtype::f32,
           {bias_misplaced, "rounding",
            site.contract.bias_after_round ? "the bias is added before the sum is rounded"
                                           : "the bias is added after the sum is rounded"},
           &GemmHooks::other_bias_add, true);
}

}  // namespace
}  // namespace gemm_fault

Faults<GemmKernel> gemm_faults(const GemmSite& site) {
  gemm_fault::FaultList list{site};
  gemm_fault::add_rounding_faults(list);
  gemm_fault::add_truncation_faults(list);
  gemm_fault::add_result_scale_faults(list);
  gemm_fault::add_bias_faults(list);
  gemm_fault::add_scale_faults(list);
  gemm_fault::add_cover_faults(list);
  gemm_fault::add_precision_faults(list);
  gemm_fault::add_code_faults(list);
  return std::move(list.faults);
}

Faults<GemmKernel> gemm_faults(const Case& contract, const Shape& shape) {
  const Gemm blank = gemm_operation_of(contract).blank(contract, {shape.end() - 3, shape.end()});
  return gemm_faults(site_of(contract, blank, shape.size() > 3));
}

GemmSite site_of(const Case& contract, const Gemm& gemm, bool batched) {
  const GemmStorage stored = gemm_operation_of(contract).storage(contract);
  const bool shuffled = stored.a_scale_layout == Layout::aiter_shuffle ||
                        stored.b_scale_layout == Layout::aiter_shuffle;
  return {gemm,
          stored.blocks.kind,
          batched,
          shuffled && gemm.a.groups % 8 != 0,
          keeps_f32_subnormals(contract),
          stored.result_scale};
}

}  // namespace fp8check
