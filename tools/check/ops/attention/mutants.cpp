// Attention's kernels for the self-test.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "core/contract.h"
#include "core/random_data.h"
#include "faults/trigger.h"
#include "numerics/format_traits.h"
#include "ops/attention/contract.h"
#include "ops/attention/faults.h"
#include "ops/attention/operation.h"

namespace fp8check {
namespace {

using Varies = AttentionFault::Varies;

// Kernels differ in more than their faults, so mutants take turns at legal ways too.
FlashSchedule schedule_for(const AttentionFault& fault, int64_t turn) {
  FlashSchedule schedule{.tile = 32 << turn % 3, .descending = turn % 2 == 1};
  schedule.natural = turn % 4 == 2 && fault.fault.of != FlashFault::log2e;
  schedule.approximate = turn % 5 == 3;
  if (fault.varies == Varies::with_splits) schedule = {.splits = 2 << turn % 3};
  if (fault.fault.what == FlashFault::What::normalizes_first) schedule.tile = 0;
  if (fault.fault.what == FlashFault::What::subtracts_infinities) schedule.descending = false;
  return schedule;
}

Keys legal_keys(const Arch& arch, bool paged, Random& random) {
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
  return keys;
}

// What a kernel may do under p_scale=any: a power of two, a value of e4m3, a tie of its cast, any
// other number, or a p_scale for each tile.
AttentionContract with_safe_p_scale(AttentionContract contract, Random& random) {
  if (!contract.any_p_scale) return contract;
  const double most = largest(contract.weights);
  const double any = kLeastSafePScale + (most - kLeastSafePScale) * random.uniform();
  const double value = round_to(contract.weights, any);
  const double tie = value + std::copysign(ulp_at(contract.weights, any) / 2, any - value);
  const double near_a_power = std::exp2(std::round(std::log2(any)));
  contract.p_scale_per_tile = random.below(6) == 0;
  contract.p_scale = contract.p_scale_per_tile
                         ? most
                         : one_of(random, {contract.p_scale, kLeastSafePScale, value, tie, any});
  // One that is too near a power of two to be told from it has to be declared.
  if (std::abs(contract.p_scale / near_a_power - 1) < 0x1p-9) contract.p_scale = near_a_power;
  return contract;
}

AttentionFault with_p_scale_of(double p_scale, bool per_tile) {
  return {.kind = "", .how = "", .misread = [=](Attention& x) {
            x.contract.p_scale = p_scale;
            x.contract.p_scale_per_tile = per_tile;
          }};
}

FlashSchedule legal_schedule(const AttentionContract& contract, Random& random, Names& words) {
  FlashSchedule schedule{.tile = one_of(random, {16, 32, 48, 64, 128, 256, 0}),
                         .splits = one_of(random, {1, 1, 2, 3, 8})};
  words = {fmt::format("tiles of {}, {} splits", schedule.tile, schedule.splits)};
  const auto toss = [&](bool& flag, const char* word, bool allowed = true) {
    flag = random.below(3) == 0 && allowed;
    if (flag) words.emplace_back(word);
  };
  toss(schedule.descending, "descending");
  toss(schedule.natural, "natural");
  toss(schedule.approximate, "approximate");
  toss(schedule.polynomial, "polynomial");
  toss(schedule.fused, "fused");
  toss(schedule.scales_first, "scales first");
  toss(schedule.narrow, "narrow");
  toss(schedule.totals_casts, "totals casts");
  toss(schedule.merges_logs, "merges logs");
  toss(schedule.normalizes, "normalizes", schedule.tile == 0 && !is_fp8(contract.weights));
  bool lazy = false;
  toss(lazy, "lazy", !contract.p_scale_per_tile);
  const double room = std::log2(largest(contract.weights) / contract.p_scale) - 0.01;
  if (lazy) schedule.lazy = static_cast<float>(std::clamp(room, 0.0, 8.0));
  return schedule;
}

}  // namespace

std::function<void(Case&)> flash_runner(const FlashSchedule& schedule,
                                        const AttentionFault& fault) {
  return [schedule, fault](Case& filled) {
    FlashKernel{schedule, fault.fault}.run(fault.view_of(read_attention(filled)),
                                           filled.tensors.at("out"));
  };
}

// Each fault is on everywhere, and then behind a gate. Shapes are small, to keep the test short.
static std::vector<Specimen> attention_mutants(const Operation& operation) {
  const bool paged = operation.name() == "paged-attention";
  const std::array gates{Trigger::range("Sq", 1, 1), Trigger::slice("head", 2, 3, 3),
                         Trigger::slice("row", 1, 1, 1), Trigger::slice("sequence", 0, 1, 1)};
  const std::vector<AttentionFault>& faults = attention_faults(paged);
  const auto common = std::ssize(attention_faults(false));
  std::vector<Specimen> all;
  for (int64_t turn = 0; turn < std::ssize(faults); ++turn) {
    const AttentionFault& fault = faults[turn];
    const auto mutant = [&](int64_t queries, const FlashSchedule& schedule) {
      const std::string shape = fmt::format("2x{}x{}x4x2x{}{}", queries, fault.context,
                                            fault.head_size, paged ? "x4" : "");
      const char* arch = turn % 8 == 0 && fault.keys.empty() ? "gfx942" : "sm_90";
      Keys keys = fault.keys;
      keys.try_emplace("p_scale", "1");
      return Specimen{fault.kind, fault.how, request_of(operation.name(), arch, {shape}, keys),
                      flash_runner(schedule, fault)};
    };
    // The two operations share most faults and all their probes, so they share the forms too.
    if (turn >= common || paged == (turn % 2 == 0)) {
      all.push_back(mutant(2, schedule_for(fault, turn / 2)));
    }
    if (turn >= common || paged != (turn % 2 == 0)) {
      const FlashSchedule schedule = schedule_for(fault, turn / 2 + 1);
      // One query has no mask to speak of, and the first row and sequence hide some faults.
      const size_t gate = fault.keys.contains("causal") || fault.kind == "descale-wrong-slot" ||
                                  fault.kind == "head-map"
                              ? 3
                              : turn / 2 % gates.size();
      all.push_back(
          triggered(mutant(gate == 0 ? 1 : 2, schedule), flash_runner(schedule, {}), gates[gate]));
    }
  }
  // The default contract takes no p_scale under 128, and no other p_scale hides a fault.
  const auto add = [&](const std::string& kind, const std::string& how,
                       const AttentionFault& fault) {
    const std::string shape = paged ? "2x2x141x4x2x40x4" : "2x2x141x4x2x40";
    all.push_back({kind, how + ", with no p_scale",
                   request_of(operation.name(), "sm_90", {shape}, {}), flash_runner({}, fault)});
  };
  for (const double p_scale : {1, 16, 100}) {
    add("p-underflow", fmt::format("the weights are lifted by {}", p_scale),
        with_p_scale_of(p_scale, false));
  }
  for (const double p_scale : {200, 448}) {
    AttentionFault fault = with_p_scale_of(p_scale, false);
    fault.fault = {FlashFault::What::truncates, 'p'};
    add("truncation", fmt::format("weights that are lifted by {} are truncated", p_scale), fault);
  }
  return all;
}

static Specimen legal_attention(const Operation& operation, Random random) {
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
  const Request request =
      request_of(operation.name(), arch.name, {fmt::to_string(fmt::join(shape, "x"))},
                 legal_keys(arch, paged, random));
  const Case contract =
      with_complete_contract({"", operation.name(), arch.name, request.keys, {}, {}});
  Names words;
  const AttentionContract own = with_safe_p_scale(attention_contract(contract, 1), random);
  const FlashSchedule schedule = legal_schedule(own, random, words);
  words.push_back(own.p_scale_per_tile ? "a lift for each tile"
                                       : fmt::format("a lift of {}", own.p_scale));
  return Specimen{"", fmt::to_string(fmt::join(words, ", ")), request,
                  flash_runner(schedule, with_p_scale_of(own.p_scale, own.p_scale_per_tile))};
}

const FaultModel& attention_fault_model() {
  static const FaultModel model{attention_mutants, legal_attention, diagnose_attention};
  return model;
}

}  // namespace fp8check
