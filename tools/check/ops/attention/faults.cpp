// The ways in which attention goes wrong.
#include "ops/attention/faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace fp8check {
namespace {

using Contract = AttentionContract;
using Point = FlashHooks::Point;
using enum FlashHooks::What;
using enum FaultKind;

const Keys kCausal{{"causal", "true"}};
const Keys kWindow{{"causal", "true"}, {"window", "100"}};
const Keys kRagged{{"k_lens", "true"}};
const Keys kScaledBy256{{"p_scale", "256"}};
const Keys kBf16{{"p_dtype", "bf16"}};

FlashHooks by(FlashHooks::What what, double amount) { return {.what = what, .amount = amount}; }

// The kernel takes one member of its contract to have this value.
template <class Value>
std::function<void(Attention&)> taking(Value Contract::*member, std::type_identity_t<Value> value) {
  return [=](Attention& x) { x.contract.*member = value; };
}

struct FlashFaults {
  using Text = const std::string&;
  Faults<FlashKernel> all;

  FaultInfo& add(FaultKind kind, Text id, Text description, FlashHooks hooks, Needs needs = 0,
                 const Keys& keys = {}) {
    FaultInfo& fault = all.emplace_back(kind, id, description, &FlashKernel::hooks, hooks, needs);
    fault.keys = keys;
    return fault;
  }
  FaultInfo& misread(FaultKind kind, Text id, Text description,
                     const std::function<void(Attention&)>& change, const Keys& keys = {},
                     Needs needs = 0) {
    FaultInfo& fault =
        all.emplace_back(kind, id, description, &FlashKernel::misread, change, needs);
    fault.keys = keys;
    return fault;
  }
};

void add_casts(FlashFaults& list) {
  for (const char of : {'q', 'k', 'v'}) {
    const std::string name(1, of);
    const auto about = [&](const char* text) { return fmt::format("'{}' {}", of, text); };
    list.add(flush_subnormal, name, about("loses its subnormals"), {flushes_subnormals, of});
    list.add(decode_as_normal, name, about("always has a hidden 1"), {decodes_as_normal, of});
    list.add(fn_fnuz_swap, name, about("is read as the wrong one of fn and fnuz"),
             {swaps_fnuz, of});
    list.add(element_misplaced, name, about("has columns 31 and 32 swapped"),
             {.what = swaps_neighbours, .of = of, .amount = 31});
  }
  list.add(flush_subnormal, "p", "subnormal weights are lost", {flushes_subnormals, 'p'}, kTiles);
  list.add(flush_subnormal, "qkv", "every operand loses its subnormals",
           {flushes_subnormals, Point::operands});
  list.add(fn_fnuz_swap, "kv", "'k' and 'v' are read as the wrong one of fn and fnuz",
           {swaps_fnuz, Point::caches});
  list.add(fn_fnuz_swap, "qkv", "every operand is read as the wrong one of fn and fnuz",
           {swaps_fnuz, Point::operands});
  list.add(ties_away, "p", "weights just under the tie at 0.53125 round up",
           by(moves_tie, 0.53125));
  list.add(truncation, "p", "the weights are truncated", {truncates, 'p'});
  list.add(truncation, "out", "the output is truncated", {truncates, 'o'});
  list.add(output_clamped, "f16", "the output is clamped to f16's range", by(clamps_output, 65504));
  list.add(double_round, "p", "the weights are cast through bf16", {rounds, 'p'});
  list.add(double_round, "out", "the output is cast through f16", {rounds, 'o', Dtype::f16});
  list.add(narrow_weights, "e5m2", "the weights are cast to e5m2", {rounds, 'p', Dtype::e5m2});
  list.misread(
      narrow_weights, "e4m3", "the weights are cast to FP8, as with p_dtype=e4m3",
      [](Attention& x) {
        x.contract.weights = Dtype::e4m3fn;
        x.contract.p_scale = std::min(x.contract.p_scale, 256.0);
      },
      kBf16);
  list.misread(silent_fallback, "p", "the weights stay in 16 bits, as with p_dtype=bf16",
               taking(&Contract::weights, Dtype::bf16));
  list.misread(double_round, "q", "q is scaled and rounded again, as with prescale=q",
               [](Attention& x) {
                 if (x.contract.scores == Dtype::f32) x.contract.prescale = Contract::Prescale::q;
               });
  list.misread(
      double_round, "qkv", "the operands are scaled into bf16, as with dequantize=bf16",
      [](Attention& x) {
        if (!is_fp8(x.contract.weights)) x.contract.dequantize = Dtype::bf16;
      },
      kBf16);
  list.misread(
      double_round, "v-scale",
      "the output is rounded before v_scale, as with v_scale_at=after-round",
      [](Attention& x) {
        x.contract.late_v_scale =
            !is_fp8(x.contract.weights) && x.contract.dequantize == Dtype::f32;
      },
      kBf16);
  list.add(truncation, "unscaled", "the output is truncated before v_scale",
           {truncates, Point::unscaled}, 0, {{"p_dtype", "bf16"}, {"v_scale_at", "after-round"}});
}

void add_scales(FlashFaults& list) {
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
    const std::string id(1, name[0]);
    list.misread(scale_sanitized, id, subject + " is at least 1e-6",
                 each([](double x) { return std::max(x, 1e-6); }));
    list.misread(scale_sanitized, id + "-floor", subject + " is at least 1e-20 in magnitude",
                 each([](double x) { return std::copysign(std::max(std::abs(x), 1e-20), x); }));
    list.misread(scale_sanitized, id + "-ceiling", subject + " is at most 1e20",
                 each([](double x) { return std::min(x, 1e20); }));
    list.misread(scale_ignored, id, subject + " is taken as 1", each([](double) { return 1.0; }));
    list.misread(scale_rounded_late, id, subject + " is cut to a power of two",
                 each([](double x) { return std::exp2(std::logb(x)); }));
    list.misread(narrow_scale, id, subject + " is held in bf16",
                 each([](double x) { return round_to(Dtype::bf16, x); }));
    list.misread(descale_wrong_slot, id + "-sequence", subject + " is that of sequence 0",
                 take({member}, true, false));
    list.misread(descale_wrong_slot, id + "-head", subject + " is that of head 0",
                 take({member}, false, true));
  }
  const std::vector<Scales> every{tensors[0].second, tensors[1].second, tensors[2].second};
  list.misread(descale_wrong_slot, "sequence", "the scales are those of sequence 0",
               take(every, true, false));
  list.misread(descale_wrong_slot, "head", "the scales are those of head 0",
               take(every, false, true));
  list.misread(descale_wrong_slot, "first", "each scale is its tensor's first",
               take(every, true, true));
  list.misread(descale_wrong_slot, "kv-head", "q_scale is indexed by the KV head",
               [](Attention& x) {
                 for (int64_t i = std::ssize(x.q_scales); i-- > 0;) {
                   x.q_scales[i] = x.q_scales[i - i % x.heads() + i % x.heads() / x.group()];
                 }
               });
  list.misread(descale_wrong_slot, "modulo", "query head h has the q_scale of KV head h % Hkv",
               [](Attention& x) {
                 const std::vector<float> given = x.q_scales;
                 for (int64_t i = 0; i < std::ssize(given); ++i) {
                   x.q_scales[i] = given[i - i % x.heads() + i % x.kv_heads() * x.group()];
                 }
               },
               {{"scales", "kv-head"}});
  list.misread(descale_wrong_slot, "swapped", "k_scale and v_scale are swapped",
               [](Attention& x) { std::swap(x.k_scales, x.v_scales); });
  list.misread(scale_ignored, "kv", "k_scale and v_scale are taken as 1", [](Attention& x) {
    x.k_scales = x.v_scales = std::vector(x.k_scales.size(), 1.0F);
  });
  list.misread(scale_ignored, "qkv", "every scale is taken as 1", [=](Attention& x) {
    for (const Scales member : every) std::ranges::fill(x.*member, 1);
  });
  list.misread(scale_ignored, "softmax-one", "softmax_scale is taken as 1",
               taking(&Contract::softmax_scale, 1));
  list.misread(scale_ignored, "softmax-default", "softmax_scale is taken as 1/sqrt(D)",
               [](Attention& x) { x.contract.softmax_scale = 1 / std::sqrt(x.d()); },
               {{"softmax_scale", "0.09"}});
  list.misread(scale_ignored, "log2e", "exp2 is used without log2(e)",
               [](Attention& x) { x.contract.softmax_scale *= std::numbers::ln2; });
  list.misread(narrow_scale, "softmax", "softmax_scale is held in bf16",
               [](Attention& x) {
                 x.contract.softmax_scale = round_to(Dtype::bf16, x.contract.softmax_scale);
               },
               {{"softmax_scale", "0.0632"}});
  list.add(narrow_scale, "log2e", "log2(e) is held in bf16", {rounds, Point::log2e}, kExp2);
  list.add(narrow_scale, "product", "the product of the logit's scales is held in bf16",
           {rounds, Point::factor});
  list.add(narrow_scale, "inverse", "the reciprocal of the sum is held in bf16",
           {rounds, Point::inverse});
  list.add(narrow_scale, "rescale", "the rescaling factor is held in bf16",
           {rounds, Point::rescale}, kTiles);
}

void add_indexing(FlashFaults& list) {
  list.add(mask_edge, "next-key", "a row sees the key after its own", by(moves_mask, 1), 0,
           kCausal);
  list.add(mask_edge, "own-key", "a row misses its own key", by(moves_mask, -1), 0, kCausal);
  list.add(mask_edge, "long-window", "the window is one key too long", by(moves_window, 1), 0,
           kWindow);
  list.add(mask_edge, "short-window", "the window is one key too short", by(moves_window, -1), 0,
           kWindow);
  list.misread(mask_edge, "top-left", "the mask is that of causal=top-left",
               taking(&Contract::causal, Contract::Causal::top_left), kCausal);
  list.misread(mask_edge, "bottom-right", "the mask is that of causal=true",
               taking(&Contract::causal, Contract::Causal::bottom_right), {{"causal", "top-left"}});
  list.misread(mask_edge, "no-mask", "the mask is that of causal=false",
               taking(&Contract::causal, Contract::Causal::none), kCausal);
  list.misread(mask_edge, "no-window", "there is no window", taking(&Contract::window, 0), kWindow);
  list.misread(mask_edge, "window-1", "window=1 is taken for no window",
               [](Attention& x) { x.contract.window *= x.contract.window == 1 ? 0 : 1; },
               {{"window", "1"}});
  list.misread(mask_edge, "q-lens", "q_lens is ignored",
               [](Attention& x) {
                 for (Sequence& sequence : x.sequences) sequence.queries = x.queries();
               },
               {{"causal", "true"}, {"q_lens", "true"}});
  list.add(head_map, "modulo", "query head h uses KV head h % Hkv", {heads_by_modulo});
  list.add(key_dropped, "100", "key 100 is left out", by(drops_key, 100));
  list.add(k_tail_dropped, "tile", "the last, partial tile of keys is left out", {drops_last_tile},
           kTiles);
  list.add(k_tail_dropped, "columns", "q.k stops at a multiple of 64 columns",
           by(drops_last_columns, 64))
      .lengths = {{"Sk", 40}, {"D", 80}};
  list.add(k_tail_dropped, "splits", "the splits leave out the remainder of the keys",
           {drops_split_remainder}, kSplits);
  list.add(splitk_overlap, "tiles", "each KV split reads whole tiles, and so overlaps the next",
           {overlaps_splits}, kSplits);
  list.add(padding_consumed, "zeros", "zeros past the last key are not masked",
           {sees_zeros_past_the_end}, kTiles);
  list.add(padding_consumed, "values", "values past the last key are multiplied by zero",
           {multiplies_padding}, 0, kRagged);
  list.add(empty_sequence_nan, "no-keys", "a row that sees no key gives NaN", {divides_by_zero}, 0,
           kRagged);
  list.add(empty_sequence_nan, "hidden-tile", "a hidden tile subtracts -Inf from -Inf",
           {subtracts_infinities}, kTiles | kAscending, kWindow)
      .lengths = {{"Sk", 301}, {"D", 16}};
}

void add_softmax(FlashFaults& list) {
  for (const double start : {0.0, -1e4, -5e4}) {
    list.add(finite_maximum, fmt::format("start-{}", std::abs(start)),
             fmt::format("the maximum starts at {}", start), by(starts_maximum_at, start));
  }
  list.add(narrow_logits, "exponent", "a logit less the maximum is held in bf16",
           {rounds, Point::exponent});
  list.add(finite_maximum, "mask", "hidden keys get a logit of -10000",
           by(hides_by_finite_logit, -1e4), 0, kCausal);
  list.add(narrow_sum, "divisor", "the output is divided by a sum in bf16",
           {rounds, Point::divisor});
  list.add(narrow_scale, "rescale-bf16", "bf16 weights are rescaled by a factor in bf16",
           {rounds, Point::rescale}, kTiles, kBf16)
      .lengths = {{"Sk", 2101}, {"D", 16}};
  list.add(coarse_exp, "all", "the exponential is 0.2% off", by(coarse_exponential, 2e-3));
  list.add(sum_epsilon, "added", "0.003 is added to the sum of the weights", by(pads_total, 3e-3));
  list.add(rescale_skipped, "sums", "the sums of the values are not rescaled",
           {skips_rescale, Point::sums}, kTiles);
  list.add(rescale_skipped, "total", "the sum of the weights is not rescaled",
           {skips_rescale, Point::total}, kTiles);
  list.add(rescale_skipped, "above-90", "a factor above 0.9 is taken as 1",
           by(skips_small_rescales, 0.9), kTiles)
      .lengths = {{"Sk", 701}, {"D", 16}};
  list.add(rescale_skipped, "above-99", "a factor above 0.99 is taken as 1",
           by(skips_small_rescales, 0.99), kTiles)
      .lengths = {{"Sk", 4101}, {"D", 16}};
  list.add(rescale_skipped, "splits", "splits are merged as they are",
           {skips_rescale, Point::partials}, kSplits);
  list.add(no_promotion, "sums",
           "P.V stays in the tensor core's low-precision accumulator, as with accumulate=fast",
           {never_promotes}, kTiles)
      .lengths = {{"Sk", 701}, {"D", 16}};
  list.add(p_saturate, "lazy-4", "the maximum is kept until it is passed by 2^4",
           by(keeps_stale_maximum, 4), kTiles, kScaledBy256);
  list.add(p_saturate, "lazy-12", "the maximum is kept until it is passed by 2^12",
           by(keeps_stale_maximum, 12), kTiles, {{"p_scale", "1"}});
  list.add(p_underflow, "rescale", "a rescaling factor under 2^-8 is taken as 0",
           by(flushes_rescale, 8), kTiles);
  list.add(p_underflow, "low-tiles", "a tile whose weights are all under 2^-9 is skipped",
           by(skips_low_tiles, 9), kTiles, kScaledBy256);
  list.add(p_underflow, "per-tile",
           "a tile's p_scale is multiplied by its largest weight, and not divided",
           {p_scale_times_peak}, kTiles, {{"p_scale", "per-tile"}});
  list.add(p_underflow, "normalized", "the weights are divided by their sum before the cast",
           {normalizes_first}, kNoTiles);
  list.misread(p_underflow, "unscaled",
               "the weights are not scaled up before their cast, as with p_scale=1",
               with_p_scale_of(1, false), kScaledBy256, kTiles);
}

void add_narrow_values(FlashFaults& list) {
  for (const Dtype format : {Dtype::bf16, Dtype::f16}) {
    const auto held = [&](FaultKind kind, const char* id, const char* what, char point,
                          Needs needs) {
      list.add(kind, fmt::format("{}-{}", id, name_of(format)),
               fmt::format("{} held in {}", what, name_of(format)), {rounds, point, format}, needs);
    };
    held(narrow_logits, "dot", "q.k is", Point::dot, 0);
    held(narrow_logits, "logits", "the logits are", Point::logit, 0);
    held(narrow_sum, "total", "the sum of the weights is", Point::total, kTiles);
    if (format == Dtype::f16) list.all.back().lengths = {{"Sk", 2101}, {"D", 16}};
    held(narrow_sum, "sums", "the sums of the values are", Point::sums, kTiles);
    held(narrow_sum, "products", "each tile's products are", Point::products, 0);
    held(splitk_narrow_partials, "output", "each split's output is", Point::partials, kSplits);
    held(splitk_narrow_partials, "log-sum", "each split's log-sum is", Point::log_total, kSplits);
  }
}

void add_pages(FlashFaults& list) {
  const auto each = [](void (*change)(Sequence&, const Attention&)) {
    return [=](Attention& x) {
      const Attention given = x;
      for (Sequence& sequence : x.sequences) change(sequence, given);
    };
  };
  list.misread(page_lookup, "first-row", "every sequence uses row 0 of the table",
               each([](Sequence& own, const Attention& x) { own.blocks = x.sequences[0].blocks; }));
  list.misread(page_lookup, "consecutive", "a sequence's blocks are taken to be consecutive",
               each([](Sequence& own, const Attention& x) {
                 for (size_t i = 1; i < own.blocks.size(); ++i) {
                   own.blocks[i] = (own.blocks[i - 1] + 1) % x.k.size().blocks;
                 }
               }));
  list.misread(page_lookup, "pairs", "the table is read once for two pages",
               each([](Sequence& own, const Attention&) {
                 for (size_t i = 1; i < own.blocks.size(); i += 2)
                   own.blocks[i] = own.blocks[i - 1];
               }));
  list.misread(page_lookup, "8-bits", "block numbers are held in 8 bits",
               each([](Sequence& own, const Attention&) {
                 for (int64_t& block : own.blocks) block = std::max<int64_t>(block, 0) % 256;
               }))
      .lengths = {{"Sk", 701}, {"D", 16}};
  list.misread(k_tail_dropped, "page", "the last, partial page is left out",
               each([](Sequence& own, const Attention& x) {
                 own.keys -= std::min(own.keys, (own.start + own.keys) % x.k.size().page);
               }));
  list.misread(
      padding_consumed, "k-starts", "k_starts is ignored",
      each([](Sequence& own, const Attention&) { own.keys += std::exchange(own.start, 0); }),
      {{"k_starts", "true"}});
  list.misread(padding_consumed, "window", "a window reaches back before k_starts",
               each([](Sequence& own, const Attention& x) {
                 if (x.contract.window > 0) own.keys += std::exchange(own.start, 0);
               }),
               {{"k_starts", "true"}, {"causal", "true"}, {"window", "2000"}});
  list.misread(cache_layout, "nhd", "the caches are read as cache_layout=nhd",
               [](Attention& x) {
                 x.k = x.k.read_as(Cache::Layout::nhd);
                 x.v = x.v.read_as(Cache::Layout::nhd);
               },
               {{"cache_layout", "hnd"}});
  list.misread(cache_layout, "hnd", "the caches are read as cache_layout=hnd", [](Attention& x) {
    x.k = x.k.read_as(Cache::Layout::hnd);
    x.v = x.v.read_as(Cache::Layout::hnd);
  });
}

// Where two faults give the same bits, the earlier one is named first.
Faults<FlashKernel> list_faults(bool paged) {
  FlashFaults list;
  add_casts(list);
  add_scales(list);
  add_softmax(list);
  add_narrow_values(list);
  add_indexing(list);
  if (paged) add_pages(list);
  for (FaultInfo& fault : list.all) {
    if (paged) fault.keys.erase("k_lens");  // it always has them
    if (fault.keys.contains("causal") || fault.kind == descale_wrong_slot || fault.kind == head_map)
      fault.needs |= kWholeSequence;
  }
  return list.all;
}

}  // namespace

std::function<void(Attention&)> with_p_scale_of(double p_scale, bool per_tile) {
  return [=](Attention& x) {
    x.contract.p_scale = p_scale;
    x.contract.p_scale_per_tile = per_tile;
  };
}

const Faults<FlashKernel>& attention_faults(bool paged) {
  static const std::array both{list_faults(false), list_faults(true)};
  return both[paged ? 1 : 0];
}

std::vector<FlashSchedule> schedules_for(const FaultInfo& fault) {
  if ((fault.needs & kSplits) != 0) return {{.splits = 2}, {.splits = 4}, {.splits = 8}};
  if ((fault.needs & kTiles) != 0) return {{64}, {128}, {32}, {64, true}, {128, true}, {32, true}};
  return {{.tile = (fault.needs & kNoTiles) != 0 ? 0 : 64}};
}

}  // namespace fp8check
