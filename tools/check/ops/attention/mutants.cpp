// Attention's kernels for the self-test.
#include <fmt/format.h>

#include <cmath>

#include "core/random_data.h"
#include "faults/model.h"
#include "ops/attention/faults.h"

namespace fp8check {
namespace {

Keys draw_attention_keys(const Arch& arch, bool paged, Random& random) {
  const auto sometimes = [&](int64_t one_in) { return random.below(one_in) == 0; };
  const std::string e5m2(name_of(arch.e5m2));
  const std::string half = one_of(random, {"bf16", "f16"});
  const bool fnuz = format_of(arch.e4m3).specials == Specials::fnuz;
  const std::string p_scale =
      fnuz ? one_of(random, {"128", "240", "16"}) : one_of(random, {"256", "448", "16"});
  Keys keys = one_of<Keys>(
      random,
      {{},
       {},
       {},
       {{"p_scale", "1"}},
       {{"p_scale", p_scale}},
       {{"p_scale", p_scale}},
       {{"p_scale", "per-tile"}},
       {{"p_scale", "100"}},
       {{"q_dtype", e5m2}},
       {{"prescale", "q"}},
       {{"p_dtype", half}},
       {{"p_dtype", half}, {"q_dtype", half}},
       {{"q_dtype", half}, {"dequantize", half}},
       {{"q_dtype", half}, {"dequantize", half}, {"score_dtype", half}, {"prescale", "qk"}}});
  keys["causal"] = one_of(random, {"false", "true", "true", "top-left"});
  if (sometimes(3)) keys["window"] = std::to_string(random.between(1, 80));
  if (sometimes(3)) keys["out_dtype"] = one_of(random, {"bf16", "f16", "f32"});
  if (sometimes(3)) keys["q_lens"] = "true";
  if (sometimes(2)) keys[paged ? "k_starts" : "k_lens"] = "true";
  if (sometimes(4)) keys["scales"] = one_of(random, {"tensor", "sequence", "kv-head"});
  if (sometimes(4)) keys["softmax_scale"] = fmt::format("{:.3f}", 0.01 + random.uniform() / 2);
  if (sometimes(8)) keys["accumulate"] = "fast";
  if (sometimes(8)) keys["partials"] = half;
  if (paged) keys["cache_layout"] = one_of(random, {"nhd", "hnd", "classic"});
  if (sometimes(4)) keys["empty_rows"] = "any";
  if (keys.contains("p_dtype") && sometimes(2)) keys["v_scale_at"] = "after-round";
  return keys;
}

// Kernels differ in more than their faults, so mutants have various legal schedules too.
FlashSchedule base_schedule(Needs needs, Random& random) {
  if ((needs & kSplits) != 0) return {.splits = one_of(random, {2, 4, 8})};
  return {.tile = (needs & kNoTiles) != 0 ? 0 : one_of(random, {32, 64, 128}),
          .descending = random.below(2) == 0 && (needs & kAscending) == 0,
          .natural = random.below(4) == 0 && (needs & kExp2) == 0,
          .approximate = random.below(5) == 0};
}

FlashKernel base_attention(const FaultSite& site, Needs needs, Random random) {
  return {.schedule = base_schedule(needs, random),
          .least_keys = key_is(site.contract, "empty_rows", "any") ? 1 : 0};
}

// Those that a diagnosis tries, and two that it tells by their bits.
Faults<FlashKernel> with_unwritten_rows(const Case& contract) {
  Faults<FlashKernel> all = attention_faults(contract.kernel == "paged-attention");
  const auto add = [&](const char* name, const char* description, int64_t least_keys) {
    FaultInfo& fault = all.emplace_back(FaultKind::output_unwritten, name, description,
                                        &FlashKernel::least_keys, least_keys, kWholeSequence);
    if (contract.kernel == "attention") fault.keys = {{"k_lens", "true"}};
  };
  add("no-keys", "a row that sees no key is not written, as with empty_rows=any", 1);
  add("one-key", "a row that sees one key is taken for empty, and is not written", 2);
  return all;
}

// The least forms of faults that the list has in larger ones, or at longer shapes.
void add_least_forms(Faults<FlashKernel>& all) {
  using enum FaultKind;
  using enum FlashHooks::What;
  const auto add = [&](FaultKind kind, const std::string& name, const char* description,
                       FlashHooks hooks, Needs needs = 0) -> FaultInfo& {
    return all.emplace_back(kind, "least." + name, description, &FlashKernel::hooks, hooks, needs);
  };
  add(coarse_exp, "all", "the exponential is 2^-12 off",
      {.what = coarse_exponential, .amount = 0x1p-12});
  add(sum_epsilon, "added", "0.001 is added to the sum of the weights",
      {.what = pads_total, .amount = 1e-3});
  add(finite_maximum, "start", "the maximum starts at -10^6",
      {.what = starts_maximum_at, .amount = -1e6});
  add(rescale_skipped, "above-99", "a factor above 0.99 is taken as 1",
      {.what = skips_small_rescales, .amount = 0.99}, kTiles);
  add(narrow_sum, "total-f16", "the sum of the weights is held in f16",
      {rounds, FlashHooks::total, Dtype::f16}, kTiles);
  add(narrow_scale, "rescale-f16", "the rescaling factor is held in f16",
      {rounds, FlashHooks::rescale, Dtype::f16}, kTiles);
  add(no_promotion, "sums", "P.V stays in the tensor core's low-precision accumulator for 257 keys",
      {never_promotes}, kTiles)
      .lengths = {{"Sk", 257}};
  all.emplace_back(narrow_scale, "least.v-f16", "v_scale is held in f16", &FlashKernel::misread,
                   [](Attention& x) {
                     for (float& s : x.v_scales) s = static_cast<float>(round_to(Dtype::f16, s));
                   });
}

// The default contract takes no p_scale under 128, and no other p_scale hides a fault.
Faults<FlashKernel> tested_attention_faults(const FaultSite& site) {
  Faults<FlashKernel> all;
  if (!attention_contract(site.contract, 1).any_p_scale) {
    all = with_unwritten_rows(site.contract);
    add_least_forms(all);
    return all;
  }
  for (const double p_scale : {1, 16, 100}) {
    all.emplace_back(FaultKind::p_underflow, fmt::to_string(p_scale),
                     fmt::format("its p_scale is {}", p_scale), &FlashKernel::misread,
                     with_p_scale_of(p_scale, false));
  }
  for (const double p_scale : {200, 448}) {
    all.emplace_back(FaultKind::truncation, fmt::to_string(p_scale),
                     fmt::format("its p_scale is {}, and the weights are truncated", p_scale),
                     [p_scale](FlashKernel& kernel) {
                       kernel.hooks = {FlashHooks::What::truncates, 'p'};
                       kernel.misread = with_p_scale_of(p_scale, false);
                     });
  }
  return all;
}

// Each fault has two queries on sm_90, and some are tried in fnuz formats and with one query too.
// Shapes are small, to keep the test short.
std::vector<MutantConfig> attention_configs(const std::string& operation) {
  Names in_fnuz{"flush-subnormal.q",
                "flush-subnormal.v",
                "ties-away.p",
                "silent-fallback.p",
                "descale-wrong-slot.q-head",
                "descale-wrong-slot.kv-head",
                "scale-ignored.v",
                "narrow-logits.exponent",
                "rescale-skipped.above-90",
                "output-bf16",
                "log-sum-f16",
                "splitk-overlap"};
  Names in_decoding{"decode-as-normal.q",   "decode-as-normal.v",     "truncation.p",
                    "double-round.q",       "scale-sanitized.k",      "scale-rounded-late.v",
                    "narrow-scale.softmax", "narrow-scale.log2e",     "rescale-skipped.above-99",
                    "p-underflow.per-tile", "p-underflow.normalized", "log-sum-bf16",
                    "mask-edge.window-1",   "padding-consumed.zeros"};
  Shape prefill{2, 2, 141, 4, 2, 40};
  if (operation == "paged-attention") {
    prefill.push_back(4);
    in_fnuz.emplace_back("page-lookup.8-bits");
    in_decoding.emplace_back("k-tail-dropped.page");
  }
  Shape decoding = prefill;
  decoding[1] = 1;
  const Keys unscaled{{"p_scale", "1"}};
  const std::vector parts{Trigger::slice("head", 2, 3, 3).hiding(kWholeSequence),
                          Trigger::slice("row", 1, 1, 1).hiding(kWholeSequence),
                          Trigger::slice("sequence", 0, 1, 1)};
  const std::vector one_query{Trigger::range("Sq", 1, 1).hiding(kWholeSequence)};
  const Exclusion other_heads{Exclusion::Why::not_caught_if_triggered,
                              {"ties-away.p", "p-saturate.lazy-12", "p-underflow.rescale"},
                              "the probe that shows it does so in only some of the heads"};
  const Keys any_empty{{"p_scale", "1"}, {"empty_rows", "any"}};
  const Names beside_empty_rows{"mask-edge",   "padding-consumed", "head-map",
                                "key-dropped", "k-tail-dropped",   "empty-sequence-nan.hidden-tile",
                                "truncation",  "sum-epsilon",      "output-unwritten.one-key"};
  const Keys late_v_scale{{"p_dtype", "bf16"}, {"v_scale_at", "after-round"}};
  const Names beside_late_v_scale{"truncation.out",       "double-round.out",   "narrow-scale.v",
                                  "scale-rounded-late.v", "narrow-sum.divisor", "sums-bf16",
                                  "products-bf16",        "output-bf16",        "double-round.qkv",
                                  "narrow-weights",       "output-clamped",     "sum-epsilon"};
  const Exclusion like_the_late_rounding{
      Exclusion::Why::not_caught,
      {"products-bf16", "output-bf16"},
      "the probe that shows it sees one rounding before v_scale"};
  const Names with_bf16_weights{"coarse-exp.least.all",     "sum-epsilon.least.added",
                                "narrow-scale.least.v-f16", "narrow-sum.least.total-f16",
                                "narrow-scale.inverse",     "narrow-scale.rescale"};
  const Exclusion too_small{Exclusion::Why::not_caught,
                            {"sum-epsilon.least", "narrow-sum.least",
                             "narrow-scale.least.rescale-f16", "rescale-skipped.least"},
                            "at this shape it errs no more than a legal kernel may"};
  const Exclusion too_deep{Exclusion::Why::not_caught,
                           {"finite-maximum.least"},
                           "f32 does not hold the logits that show it precisely enough"};
  const Exclusion like_a_cast{Exclusion::Why::not_caught,
                              {"coarse-exp.least", "narrow-scale.rescale"},
                              "it errs less than a cast to bf16, and is no gain on a row"};
  using enum MutantConfig::Forms;
  return {
      {"sm_90", unscaled, {prefill}, {}, {other_heads, too_small, too_deep}, parts},
      {"sm_90", unscaled, {prefill}, other_heads.faults, {}, {parts.back()}, triggered},
      {"gfx942", unscaled, {prefill}, in_fnuz, {}, parts},
      {"sm_90", unscaled, {decoding}, in_decoding, {}, one_query, triggered},
      {"gfx942", unscaled, {decoding}, in_fnuz, {}, one_query, triggered},
      {"sm_90", {}, {prefill}},
      {"sm_90", {{"p_dtype", "bf16"}}, {prefill}, with_bf16_weights, {too_small, like_a_cast}},
      {"sm_90", any_empty, {prefill}, beside_empty_rows, {too_small}},
      {"sm_90", late_v_scale, {prefill}, beside_late_v_scale, {like_the_late_rounding, too_small}}};
}

CpuKernel right_attention(const Operation& operation, Random random) {
  const bool paged = operation.name() == "paged-attention";
  const Arch& arch = all_archs()[random.below(std::ssize(all_archs()))];
  const int64_t kv_heads = random.between(1, 2);
  const bool decodes = random.below(3) == 0;
  Shape shape{random.between(1, 3),
              decodes ? 1 : random.between(2, 20),
              random.between(1, decodes ? 1200 : one_of(random, {20, 150})),
              kv_heads * random.between(1, 3),
              kv_heads,
              one_of(random, {16, 32, 64, 80, 128})};
  if (paged) shape.push_back(one_of(random, {1, 16, 64}));
  const Keys keys = draw_attention_keys(arch, paged, random);
  return right_attention_for(request_of(operation.name(), arch.name, keys, {shape}), random);
}

void diagnose_in_any_pool(const Case& failed, Verdict& verdict) {
  diagnose_attention(failed, verdict);
  suspect_pool(failed, verdict);
}

}  // namespace

const FaultModel& attention_fault_model() {
  static const FaultModel model =
      fault_model<FlashKernel>({tested_attention_faults, attention_configs, base_attention,
                                right_attention, diagnose_in_any_pool});
  return model;
}

}  // namespace fp8check
