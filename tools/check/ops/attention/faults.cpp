#include "ops/attention/faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Contract = AttentionContract;
using Faults = std::vector<AttentionFault>;
using Point = FlashFault::Point;
using enum FlashFault::What;
using enum AttentionFault::Varies;

const Keys kCausal{{"causal", "true"}};
const Keys kWindow{{"causal", "true"}, {"window", "100"}};
const Keys kRagged{{"k_lens", "true"}};
const Keys kLifted{{"p_scale", "256"}};
const Keys kBf16{{"p_dtype", "bf16"}};

FlashFault by(FlashFault::What what, double amount) { return {.what = what, .amount = amount}; }

AttentionFault misreading(std::string kind, std::string how, std::function<void(Attention&)> change,
                          Keys keys = {}) {
  return {std::move(kind), std::move(how), {}, std::move(keys), little, std::move(change)};
}

AttentionFault sized(int64_t context, int64_t head_size, AttentionFault fault) {
  fault.context = context;
  fault.head_size = head_size;
  return fault;
}

void add_casts(Faults& all) {
  for (const char of : {'q', 'k', 'v'}) {
    const auto about = [&](const char* text) { return fmt::format("'{}' {}", of, text); };
    all.insert(all.end(),
               {{"flush-subnormal", about("loses its subnormals"), {flushes_subnormals, of}},
                {"decode-as-normal", about("always has a hidden 1"), {decodes_as_normal, of}},
                {"fn-fnuz-swap", about("is read in the sibling format"), {swaps_fnuz, of}},
                {"element-misplaced",
                 about("has columns 31 and 32 swapped"),
                 {.what = swaps_neighbours, .of = of, .amount = 31}}});
  }
  all.insert(
      all.end(),
      {{"flush-subnormal", "subnormal weights are lost", {flushes_subnormals, 'p'}, {}, with_tiles},
       {"flush-subnormal",
        "every operand loses its subnormals",
        {flushes_subnormals, Point::operands}},
       {"fn-fnuz-swap", "'k' and 'v' are read in the sibling format", {swaps_fnuz, Point::caches}},
       {"fn-fnuz-swap",
        "every operand is read in the sibling format",
        {swaps_fnuz, Point::operands}},
       {"ties-away", "weights just under the tie at 0.53125 round up", by(moves_tie, 0.53125)},
       {"truncation", "the weights are truncated", {truncates, 'p'}},
       {"truncation", "the output is truncated", {truncates, 'o'}},
       {"output-clamped", "the output is clamped to f16's range", by(clamps_output, 65504)},
       {"double-round", "the weights are cast through bf16", {rounds, 'p'}},
       {"double-round", "the output is cast through f16", {rounds, 'o', Dtype::f16}},
       {"narrow-weights", "the weights are cast to e5m2", {rounds, 'p', Dtype::e5m2}},
       misreading(
           "narrow-weights", "the weights are cast to FP8, as with p_dtype=e4m3",
           [](Attention& x) {
             x.contract.weights = Dtype::e4m3fn;
             x.contract.p_scale = std::min(x.contract.p_scale, 256.0);
           },
           kBf16),
       misreading("silent-fallback", "the weights stay in 16 bits, as with p_dtype=bf16",
                  [](Attention& x) { x.contract.weights = Dtype::bf16; }),
       misreading("double-round", "q is scaled and rounded again, as with prescale=q",
                  [](Attention& x) {
                    if (x.contract.scores == Dtype::f32)
                      x.contract.prescale = Contract::Prescale::q;
                  }),
       misreading(
           "double-round", "the operands are scaled into bf16, as with dequantize=bf16",
           [](Attention& x) {
             if (!is_fp8(x.contract.weights)) x.contract.dequantize = Dtype::bf16;
           },
           kBf16)});
}

void add_scales(Faults& all) {
  using Scales = std::vector<float> Attention::*;
  const std::array<std::pair<const char*, Scales>, 3> tensors{{{"q_scale", &Attention::q_scales},
                                                               {"k_scale", &Attention::k_scales},
                                                               {"v_scale", &Attention::v_scales}}};
  // Entry (sequence, head) of one tensor, or of all, takes the value of another.
  const auto take = [](const std::vector<Scales>& which, bool first_sequence, bool first_head) {
    return [=](Attention& x) {
      for (const Scales member : which) {
        std::vector<float>& scales = x.*member;
        const size_t heads = scales.size() / x.sequences.size();
        for (size_t i = 0; i < scales.size(); ++i) {
          scales[i] = scales[(first_sequence ? 0 : i - i % heads) + (first_head ? 0 : i % heads)];
        }
      }
    };
  };
  for (const auto& [name, member] : tensors) {
    const auto each = [scales = member](double (*change)(double)) {
      return [=](Attention& x) {
        for (float& scale : x.*scales) scale = static_cast<float>(change(scale));
      };
    };
    const std::string subject = name;
    all.insert(all.end(), {misreading("scale-sanitized", subject + " is at least 1e-6",
                                      each([](double x) { return std::max(x, 1e-6); })),
                           misreading("scale-ignored", subject + " is taken as 1",
                                      each([](double) { return 1.0; })),
                           misreading("scale-rounded-late", subject + " is cut to a power of two",
                                      each([](double x) { return std::exp2(std::logb(x)); })),
                           misreading("narrow-scale", subject + " is held in bf16",
                                      each([](double x) { return round_to(Dtype::bf16, x); })),
                           misreading("descale-wrong-slot", subject + " is that of sequence 0",
                                      take({member}, true, false)),
                           misreading("descale-wrong-slot", subject + " is that of head 0",
                                      take({member}, false, true))});
  }
  const std::vector<Scales> every{tensors[0].second, tensors[1].second, tensors[2].second};
  all.insert(
      all.end(),
      {misreading("descale-wrong-slot", "the scales are those of sequence 0",
                  take(every, true, false)),
       misreading("descale-wrong-slot", "the scales are those of head 0", take(every, false, true)),
       misreading("descale-wrong-slot", "each scale is its tensor's first",
                  take(every, true, true)),
       misreading("descale-wrong-slot", "q_scale is indexed by the KV head",
                  [](Attention& x) {
                    for (int64_t i = std::ssize(x.q_scales); i-- > 0;) {
                      x.q_scales[i] = x.q_scales[i - i % x.heads() + i % x.heads() / x.group()];
                    }
                  }),
       misreading("descale-wrong-slot", "query head h has the q_scale of KV head h % Hkv",
                  [](Attention& x) {
                    const std::vector<float> given = x.q_scales;
                    for (int64_t i = 0; i < std::ssize(given); ++i) {
                      x.q_scales[i] = given[i - i % x.heads() + i % x.kv_heads() * x.group()];
                    }
                  },
                  {{"scales", "kv-head"}}),
       misreading("descale-wrong-slot", "k_scale and v_scale are swapped",
                  [](Attention& x) { std::swap(x.k_scales, x.v_scales); }),
       misreading(
           "scale-ignored", "k_scale and v_scale are taken as 1",
           [](Attention& x) { x.k_scales = x.v_scales = std::vector(x.k_scales.size(), 1.0F); }),
       misreading("scale-ignored", "every scale is taken as 1",
                  [=](Attention& x) {
                    for (const Scales member : every) std::ranges::fill(x.*member, 1);
                  }),
       misreading("scale-ignored", "softmax_scale is taken as 1",
                  [](Attention& x) { x.contract.softmax_scale = 1; }),
       misreading("scale-ignored", "softmax_scale is taken as 1/sqrt(D)",
                  [](Attention& x) { x.contract.softmax_scale = 1 / std::sqrt(x.d()); },
                  {{"softmax_scale", "0.09"}}),
       misreading("scale-ignored", "exp2 is used without log2(e)",
                  [](Attention& x) { x.contract.softmax_scale *= std::numbers::ln2; }),
       misreading("narrow-scale", "softmax_scale is held in bf16",
                  [](Attention& x) {
                    x.contract.softmax_scale = round_to(Dtype::bf16, x.contract.softmax_scale);
                  },
                  {{"softmax_scale", "0.0632"}}),
       {"narrow-scale", "log2(e) is held in bf16", {rounds, Point::log2e}},
       {"narrow-scale",
        "the product of the logit's scales is held in bf16",
        {rounds, Point::factor}},
       {"narrow-scale", "the reciprocal of the sum is held in bf16", {rounds, Point::inverse}},
       {"narrow-scale",
        "the rescaling factor is held in bf16",
        {rounds, Point::rescale},
        {},
        with_tiles}});
}

void add_indexing(Faults& all) {
  const auto causal = [](Contract::Causal value) {
    return [=](Attention& x) { x.contract.causal = value; };
  };
  all.insert(
      all.end(),
      {{"mask-edge", "a row sees the key after its own", by(moves_mask, 1), kCausal},
       {"mask-edge", "a row misses its own key", by(moves_mask, -1), kCausal},
       {"mask-edge", "the window is one key too long", by(moves_window, 1), kWindow},
       {"mask-edge", "the window is one key too short", by(moves_window, -1), kWindow},
       misreading("mask-edge", "the mask is that of causal=top-left",
                  causal(Contract::Causal::top_left), kCausal),
       misreading("mask-edge", "the mask is that of causal=true",
                  causal(Contract::Causal::bottom_right), {{"causal", "top-left"}}),
       misreading("mask-edge", "the mask is that of causal=false", causal(Contract::Causal::none),
                  kCausal),
       misreading(
           "mask-edge", "there is no window", [](Attention& x) { x.contract.window = 0; }, kWindow),
       misreading("mask-edge", "window=1 is taken for no window",
                  [](Attention& x) { x.contract.window *= x.contract.window == 1 ? 0 : 1; },
                  {{"window", "1"}}),
       misreading("mask-edge", "q_lens is ignored",
                  [](Attention& x) {
                    for (Sequence& sequence : x.sequences) sequence.queries = x.queries();
                  },
                  {{"causal", "true"}, {"q_lens", "true"}}),
       {"head-map", "query head h uses KV head h % Hkv", {heads_by_modulo}},
       {"key-dropped", "key 100 is left out", by(drops_key, 100)},
       {"k-tail-dropped",
        "the last, partial tile of keys is left out",
        {drops_last_tile},
        {},
        with_tiles},
       sized(
           40, 80,
           {"k-tail-dropped", "q.k stops at a multiple of 64 columns", by(drops_last_columns, 64)}),
       {"k-tail-dropped",
        "the splits leave out the remainder of the keys",
        {drops_split_remainder},
        {},
        with_splits},
       {"splitk-overlap", "each split runs whole tiles", {overlaps_splits}, {}, with_splits},
       {"padding-consumed",
        "zeros past the last key are not masked",
        {sees_zeros_past_the_end},
        {},
        with_tiles},
       {"padding-consumed",
        "values past the last key are multiplied by zero",
        {multiplies_padding},
        kRagged},
       {"empty-sequence-nan", "a row that sees no key divides by zero", {divides_by_zero}, kRagged},
       sized(301, 16,
             {"empty-sequence-nan",
              "a hidden tile subtracts -Inf from -Inf",
              {subtracts_infinities},
              kWindow,
              with_tiles})});
}

void add_softmax(Faults& all) {
  for (const double start : {0.0, -1e4, -5e4}) {
    all.push_back({"finite-maximum", fmt::format("the maximum starts at {}", start),
                   by(starts_maximum_at, start)});
  }
  all.insert(
      all.end(),
      {{"narrow-logits", "a logit less the maximum is held in bf16", {rounds, Point::exponent}},
       {"finite-maximum", "hidden keys get a logit of -10000", by(hides_by_finite_logit, -1e4),
        kCausal},
       {"narrow-sum", "the output is divided by a sum in bf16", {rounds, Point::divisor}},
       sized(2101, 16,
             {"narrow-scale",
              "bf16 weights are rescaled by a factor in bf16",
              {rounds, Point::rescale},
              kBf16,
              with_tiles}),
       {"coarse-exp", "the exponential is 0.2% off", by(coarse_exponential, 2e-3)},
       {"sum-epsilon", "0.003 is added to the sum of the weights", by(pads_total, 3e-3)},
       {"rescale-skipped",
        "the sums of the values are not rescaled",
        {skips_rescale, Point::sums},
        {},
        with_tiles},
       {"rescale-skipped",
        "the sum of the weights is not rescaled",
        {skips_rescale, Point::total},
        {},
        with_tiles},
       sized(701, 16,
             {"rescale-skipped",
              "a factor above 0.9 is taken as 1",
              by(skips_small_rescales, 0.9),
              {},
              with_tiles}),
       sized(4101, 16,
             {"rescale-skipped",
              "a factor above 0.99 is taken as 1",
              by(skips_small_rescales, 0.99),
              {},
              with_tiles}),
       {"rescale-skipped",
        "splits are merged as they are",
        {skips_rescale, Point::partials},
        {},
        with_splits},
       sized(701, 16,
             {"no-promotion",
              "the sums stay in a narrow unit, as with accumulate=fast",
              {never_promotes},
              {},
              with_tiles}),
       {"p-saturate", "the maximum is kept until it is passed by 2^4", by(keeps_stale_maximum, 4),
        kLifted, with_tiles},
       {"p-saturate",
        "the maximum is kept until it is passed by 2^12",
        by(keeps_stale_maximum, 12),
        {{"p_scale", "1"}},
        with_tiles},
       {"p-underflow",
        "a rescaling factor under 2^-8 is taken as 0",
        by(flushes_rescale, 8),
        {},
        with_tiles},
       {"p-underflow", "a tile whose weights are all under 2^-9 is skipped", by(skips_low_tiles, 9),
        kLifted, with_tiles},
       {"p-underflow",
        "a tile's lift is multiplied by its largest weight, and not divided",
        {p_scale_times_peak},
        {{"p_scale", "per-tile"}},
        with_tiles},
       {"p-underflow", "the weights are divided by their sum before the cast", {normalizes_first}},
       {"p-underflow",
        "the weights are not lifted, as with p_scale=1",
        {},
        kLifted,
        with_tiles,
        [](Attention& x) {
          x.contract.p_scale = 1;
          x.contract.p_scale_per_tile = false;
        }}});
}

void add_narrow_values(Faults& all) {
  for (const Dtype format : {Dtype::bf16, Dtype::f16}) {
    const auto held = [&](const char* kind, const char* what, char point,
                          AttentionFault::Varies varies) {
      all.push_back({kind,
                     fmt::format("{} held in {}", what, name_of(format)),
                     {rounds, point, format},
                     {},
                     varies});
    };
    held("narrow-logits", "q.k is", Point::dot, little);
    held("narrow-logits", "the logits are", Point::logit, little);
    held("narrow-sum", "the sum of the weights is", Point::total, with_tiles);
    if (format == Dtype::f16) all.back() = sized(2101, 16, all.back());
    held("narrow-sum", "the sums of the values are", Point::sums, with_tiles);
    held("narrow-sum", "each tile's products are", Point::products, little);
    held("splitk-narrow-partials", "each split's output is", Point::partials, with_splits);
    held("splitk-narrow-partials", "each split's log-sum is", Point::log_total, with_splits);
  }
}

void add_pages(Faults& all) {
  const auto each = [](void (*change)(Sequence&, const Attention&)) {
    return [=](Attention& x) {
      const Attention given = x;
      for (Sequence& sequence : x.sequences) change(sequence, given);
    };
  };
  all.insert(
      all.end(),
      {misreading(
           "page-lookup", "every sequence uses row 0 of the table",
           each([](Sequence& own, const Attention& x) { own.blocks = x.sequences[0].blocks; })),
       misreading("page-lookup", "a sequence's blocks are taken to be consecutive",
                  each([](Sequence& own, const Attention& x) {
                    for (size_t i = 1; i < own.blocks.size(); ++i) {
                      own.blocks[i] = (own.blocks[i - 1] + 1) % x.k.size().blocks;
                    }
                  })),
       misreading("page-lookup", "the table is read once for two pages",
                  each([](Sequence& own, const Attention&) {
                    for (size_t i = 1; i < own.blocks.size(); i += 2)
                      own.blocks[i] = own.blocks[i - 1];
                  })),
       sized(701, 16,
             misreading("page-lookup", "block numbers are held in 8 bits",
                        each([](Sequence& own, const Attention&) {
                          for (int64_t& block : own.blocks)
                            block = std::max<int64_t>(block, 0) % 256;
                        }))),
       misreading("k-tail-dropped", "the last, partial page is left out",
                  each([](Sequence& own, const Attention& x) {
                    own.keys -= std::min(own.keys, (own.start + own.keys) % x.k.size().page);
                  })),
       misreading(
           "padding-consumed", "k_starts is ignored",
           each([](Sequence& own, const Attention&) { own.keys += std::exchange(own.start, 0); }),
           {{"k_starts", "true"}}),
       misreading("padding-consumed", "a window reaches back before k_starts",
                  each([](Sequence& own, const Attention& x) {
                    if (x.contract.window > 0) own.keys += std::exchange(own.start, 0);
                  }),
                  {{"k_starts", "true"}, {"causal", "true"}, {"window", "2000"}}),
       misreading("cache-layout", "the caches are read as cache_layout=nhd",
                  [](Attention& x) {
                    x.k = x.k.read_as(Cache::Layout::nhd);
                    x.v = x.v.read_as(Cache::Layout::nhd);
                  },
                  {{"cache_layout", "hnd"}}),
       misreading("cache-layout", "the caches are read as cache_layout=hnd", [](Attention& x) {
         x.k = x.k.read_as(Cache::Layout::hnd);
         x.v = x.v.read_as(Cache::Layout::hnd);
       })});
}

// Where two faults give the same bits, the earlier one is named first.
Faults list_faults(bool paged) {
  Faults all;
  add_casts(all);
  add_scales(all);
  add_softmax(all);
  add_narrow_values(all);
  add_indexing(all);
  if (!paged) return all;
  add_pages(all);
  for (AttentionFault& fault : all) fault.keys.erase("k_lens");  // it always has them
  return all;
}

}  // namespace

std::vector<FlashSchedule> AttentionFault::schedules() const {
  std::vector<FlashSchedule> all;
  if (varies == with_tiles) {
    for (const bool descending : {false, true}) {
      for (const int64_t tile : {64, 128, 32}) all.push_back({tile, descending});
    }
  } else if (varies == with_splits) {
    for (const int64_t splits : {2, 4, 8}) all.push_back({.splits = splits});
  } else {
    all.push_back({.tile = fault.what == normalizes_first ? 0 : 64});
  }
  return all;
}

const std::vector<AttentionFault>& attention_faults(bool paged) {
  static const std::array<Faults, 2> both{list_faults(false), list_faults(true)};
  return both[paged ? 1 : 0];
}

}  // namespace fp8check
