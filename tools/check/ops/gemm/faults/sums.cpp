// Faults in covering K, and in the precision of the sums.
#include "ops/gemm/faults/parts.h"
#include "units/arch.h"

namespace fp8check::gemm_fault {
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
  const auto add = [&](bool applies, FaultKind kind, Text id, Text description, const Runs& runs,
                       Needs needs = 0) {
    list.add(applies, kind, id, description, &GemmHooks::runs, runs, needs);
  };
  for (const int64_t tile : {256, 128, 64, 32, 16, 512}) {
    const auto whole_tiles = [tile](const Gemm& gemm) { return gemm.k() / tile * tile; };
    add(
        k % tile != 0 && k > tile, k_tail_dropped, fmt::format("past-{}", tile),
        fmt::format("what follows the last whole tile of {} is left out", tile),
        [=](const Gemm& gemm) { return slice_of(gemm, 0, whole_tiles(gemm)); },
        tested_if(tile == 256 || tile == 16));
    add(
        k % tile == 0 && k > tile, k_tail_dropped, fmt::format("tile-{}", tile),
        fmt::format("the last tile of {} is left out", tile),
        [=](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() - tile); },
        tested_if(tile == 32));
    add(
        k % tile != 0 && tile <= 128 && list.gemm.m() > 1, padding_consumed,
        fmt::format("tile-{}", tile),
        fmt::format("the last tile of {} runs on into the next row", tile),
        [=](const Gemm& gemm) { return slice_of(gemm, 0, round_up(gemm.k(), tile)); },
        tested_if(tile == 64));
  }
  add(k > 1, k_tail_dropped, "last", "the last k is left out",
      [](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() - 1); });
  for (const int64_t splits : {2, 3, 4, 8, 16}) {
    add(
        k % splits != 0 && k > splits, k_tail_dropped, fmt::format("slices-{}", splits),
        fmt::format("the remainder of K over {} slices is left out", splits),
        [=](const Gemm& gemm) { return slice_of(gemm, 0, gemm.k() / splits * splits); },
        kDiagnosisOnly);
    for (const int64_t tile : {128, 64, 32}) {
      add(
          ceil_div(k, splits) % tile != 0 && k > splits, splitk_overlap,
          fmt::format("{}x{}", splits, tile),
          fmt::format("each of {} slices runs whole tiles of {}", splits, tile),
          [=](const Gemm& gemm) {
            const int64_t step = ceil_div(gemm.k(), splits);
            return slices(gemm, splits, step, round_up(step, tile));
          },
          tested_if(splits * tile == 256 && tile > 32));
    }
  }
  list.add(k > kPromotion && list.gemm.a.groups > 1, stale_accumulator, "unit",
           "the unit is not cleared between blocks", [](GemmKernel& kernel) {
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
}

void add_precision_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  const GemmContract& contract = site.contract;
  if (contract.partials != Dtype::f32) return;
  const bool floats = !is_integer(site.a.codes.dtype());
  for (const Dtype partials : {Dtype::bf16, Dtype::f16}) {
    for (const int64_t splits : {2, 3, 4, 8, 16}) {
      list.add(
          site.k() > kCut * (splits - 1), splitk_narrow_partials,
          fmt::format("{}.{}", name_of(partials), splits),
          fmt::format("{} slices are added in {}", splits, name_of(partials)),
          [=](GemmKernel& kernel) {
            in_order(kernel, kPromotion);
            kernel.splits = splits;
            kernel.partials = partials;
          },
          tested_if(splits == (partials == Dtype::bf16 ? 2 : 3)));
    }
  }
  const auto add_rounding = [&](bool applies, FaultKind kind, Text id, Text description,
                                GemmHooks::Step GemmHooks::*step, const GemmHooks::Step& round) {
    for (const int64_t run : {kPromotion, kCut}) {
      list.add(
          applies && (run == kPromotion || run < site.block()), kind, fmt::format("{}.{}", id, run),
          fmt::format("{}, every {} of K", description, std::min(run, site.block())),
          [=](GemmKernel& kernel) {
            in_order(kernel, run);
            kernel.hooks.*step = round;
          },
          tested_if(run == kPromotion));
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
                 fmt::format("the unit's result is rounded to {}", name_of(dtype)),
                 &GemmHooks::run_sum, round);
  }
  add_rounding(several && floats, narrow, "run-cut-13", "the unit's result is cut to 13 bits",
               &GemmHooks::run_sum, [](double x) { return with_bits(x, kUnitBits - 1, true); });
  const bool long_sum =
      contract.promoted && floats && site.k() > (site.a.groups > 1 ? 2 : 4) * site.block();
  add_rounding(long_sum, narrow, "sum-cut-23", "the running sum is cut to 23 bits",
               &GemmHooks::running_sum, [](double x) { return with_bits(x, 23, true); });
  add_rounding(long_sum && site.a.groups > 1, no_promotion, "sum-cut-14",
               "the running sum is cut to 14 bits", &GemmHooks::running_sum,
               [](double x) { return with_bits(x, kUnitBits, true); });
  list.add(floats, narrow, "unit", "the unit keeps 13 bits", [](GemmKernel& kernel) {
    in_order(kernel, kPromotion);
    kernel.unit = {"12-bit", OneWindow{32, 12, 12, -133}, Evidence::assumed};  // one bit short
  });
  for (const int64_t run : {int64_t{1} << 31, 2 * kPromotion}) {
    list.add(
        long_sum && site.a.groups == 1 && is_fp8(site.a.codes.dtype()), no_promotion,
        run == 2 * kPromotion ? "every-256" : "never",
        run > site.k() ? "a 14-bit unit is never emptied" : "a 14-bit unit is emptied every 256",
        [run](GemmKernel& kernel) {
          in_order(kernel, run);
          kernel.unit = narrow_stand_in();
        });
  }
}

}  // namespace

void add_sum_faults(FaultList& list) {
  add_cover_faults(list);
  add_precision_faults(list);
}

}  // namespace fp8check::gemm_fault
