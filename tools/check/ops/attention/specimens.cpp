// Attention's kernels for the self-test.
#include "ops/attention/specimens.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "contract.h"
#include "format_traits.h"
#include "ops/attention/attention_operation.h"
#include "ops/attention/faults.h"
#include "ops/attention/keys.h"
#include "selftest/gate.h"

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
  const std::string half = pick(random, {"bf16", "f16"});
  const bool fnuz = format_of(arch.e4m3).specials == Specials::fnuz;
  const std::string lift =
      fnuz ? pick(random, {"128", "240", "16"}) : pick(random, {"256", "448", "16"});
  Keys keys = pick<Keys>(
      random,
      {{},
       {},
       {},
       {{"p_scale", "1"}},
       {{"p_scale", lift}},
       {{"p_scale", lift}},
       {{"p_scale", "per-tile"}},
       {{"p_scale", "100"}},
       {{"q_dtype", e5m2}},
       {{"prescale", "q"}},
       {{"p_dtype", half}},
       {{"p_dtype", half}, {"q_dtype", half}},
       {{"q_dtype", half}, {"dequantize", half}},
       {{"q_dtype", half}, {"dequantize", half}, {"score_dtype", half}, {"prescale", "qk"}}});
  keys["causal"] = pick(random, {"false", "true", "true", "top-left"});
  if (sometimes(3)) keys["window"] = std::to_string(random.between(1, 80));
  if (sometimes(3)) keys["out_dtype"] = pick(random, {"bf16", "f16", "f32"});
  if (sometimes(3)) keys["q_lens"] = "true";
  if (sometimes(2)) keys[paged ? "k_starts" : "k_lens"] = "true";
  if (sometimes(4)) keys["scales"] = pick(random, {"tensor", "sequence", "kv-head"});
  if (sometimes(4)) keys["softmax_scale"] = fmt::format("{:.3f}", 0.01 + random.uniform() / 2);
  if (sometimes(8)) keys["accumulate"] = "fast";
  if (sometimes(8)) keys["partials"] = half;
  if (paged) keys["cache_layout"] = pick(random, {"nhd", "hnd", "classic"});
  return keys;
}

// What a kernel may do under p_scale=any: a power of two, a value of e4m3, a tie of its cast, any
// other number, or a lift for each tile.
AttentionContract with_safe_lift(AttentionContract contract, Random& random) {
  if (!contract.any_lift) return contract;
  const double most = largest(contract.weights);
  const double any = kLeastSafeLift + (most - kLeastSafeLift) * random.uniform();
  const double value = round_to(contract.weights, any);
  const double tie = value + std::copysign(ulp_at(contract.weights, any) / 2, any - value);
  const double near_a_power = std::exp2(std::round(std::log2(any)));
  contract.lift_per_tile = random.below(6) == 0;
  contract.lift = contract.lift_per_tile
                      ? most
                      : pick(random, {contract.lift, kLeastSafeLift, value, tie, any});
  // One that is too near a power of two to be told from it has to be declared.
  if (std::abs(contract.lift / near_a_power - 1) < 0x1p-9) contract.lift = near_a_power;
  return contract;
}

AttentionFault lifting_by(double lift, bool per_tile) {
  return {.kind = "", .how = "", .misread = [=](Attention& x) {
            x.contract.lift = lift;
            x.contract.lift_per_tile = per_tile;
          }};
}

FlashSchedule legal_schedule(const AttentionContract& contract, Random& random, Names& words) {
  FlashSchedule schedule{.tile = pick(random, {16, 32, 48, 64, 128, 256, 0}),
                         .splits = pick(random, {1, 1, 2, 3, 8})};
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
  toss(lazy, "lazy", !contract.lift_per_tile);
  const double room = std::log2(largest(contract.weights) / contract.lift) - 0.01;
  if (lazy) schedule.lazy = static_cast<float>(std::clamp(room, 0.0, 8.0));
  return schedule;
}

}  // namespace

std::function<void(Case&)> AttentionOperation::runner(const FlashSchedule& schedule,
                                                      const AttentionFault& fault) const {
  return [this, schedule, fault](Case& filled) {
    FlashKernel{schedule, fault.fault}.run(fault.view_of(read(filled)), filled.tensors.at("out"));
  };
}

// Each fault is on everywhere, and then behind a gate. Shapes are small, to keep the test short.
std::vector<Specimen> AttentionOperation::mutants() const {
  const std::array gates{Gate::range("Sq", 1, 1), Gate::slice("head", 2, 3, 3),
                         Gate::slice("row", 1, 1, 1), Gate::slice("sequence", 0, 1, 1)};
  const std::vector<AttentionFault>& faults = attention_faults(is_paged());
  const auto common = std::ssize(attention_faults(false));
  std::vector<Specimen> all;
  for (int64_t turn = 0; turn < std::ssize(faults); ++turn) {
    const AttentionFault& fault = faults[turn];
    const auto mutant = [&](int64_t queries, const FlashSchedule& schedule) {
      const std::string shape = fmt::format("2x{}x{}x4x2x{}{}", queries, fault.context,
                                            fault.head_size, is_paged() ? "x4" : "");
      const char* arch = turn % 8 == 0 && fault.keys.empty() ? "gfx942" : "sm_90";
      Keys keys = fault.keys;
      keys.try_emplace("p_scale", "1");
      return Specimen{fault.kind, fault.how, request_of(name(), arch, {shape}, keys),
                      runner(schedule, fault)};
    };
    // The two operations share most faults and all their probes, so they share the forms too.
    if (turn >= common || is_paged() == (turn % 2 == 0)) {
      all.push_back(mutant(2, schedule_for(fault, turn / 2)));
    }
    if (turn >= common || is_paged() != (turn % 2 == 0)) {
      const FlashSchedule schedule = schedule_for(fault, turn / 2 + 1);
      // One query has no mask to speak of, and the first row and sequence hide some faults.
      const size_t gate = fault.keys.contains("causal") || fault.kind == "descale-wrong-slot" ||
                                  fault.kind == "head-map"
                              ? 3
                              : turn / 2 % gates.size();
      all.push_back(gated(mutant(gate == 0 ? 1 : 2, schedule), runner(schedule, {}), gates[gate]));
    }
  }
  // The default contract takes no lift under 128, and no other lift hides a fault.
  const auto add = [&](const std::string& kind, const std::string& how,
                       const AttentionFault& fault) {
    const std::string shape = is_paged() ? "2x2x141x4x2x40x4" : "2x2x141x4x2x40";
    all.push_back({kind, how + ", with no p_scale", request_of(name(), "sm_90", {shape}, {}),
                   runner({}, fault)});
  };
  for (const double lift : {1, 16, 100}) {
    add("p-underflow", fmt::format("the weights are lifted by {}", lift), lifting_by(lift, false));
  }
  for (const double lift : {200, 448}) {
    AttentionFault fault = lifting_by(lift, false);
    fault.fault = {FlashFault::What::truncates, 'p'};
    add("truncation", fmt::format("weights that are lifted by {} are truncated", lift), fault);
  }
  return all;
}

std::optional<Specimen> AttentionOperation::legal_kernel(Random random) const {
  const Arch& arch = built_in_archs()[random.below(std::ssize(built_in_archs()))];
  const int64_t kv_heads = random.between(1, 2);
  const bool decodes = random.below(3) == 0;
  Shape shape{random.between(1, 3),
              decodes ? 1 : random.between(2, 20),
              random.between(1, decodes ? 1200 : pick(random, {20, 150})),
              kv_heads * random.between(1, 3),
              kv_heads,
              pick(random, {16, 32, 64, 80, 128})};
  if (is_paged()) shape.push_back(pick(random, {1, 16, 64}));
  const Request request = request_of(name(), arch.name, {fmt::to_string(fmt::join(shape, "x"))},
                                     legal_keys(arch, is_paged(), random));
  const Case contract = with_complete_contract({"", name(), arch.name, request.keys, {}, {}});
  Names words;
  const AttentionContract own = with_safe_lift(attention_contract(contract, 1), random);
  const FlashSchedule schedule = legal_schedule(own, random, words);
  words.push_back(own.lift_per_tile ? "a lift for each tile"
                                    : fmt::format("a lift of {}", own.lift));
  return Specimen{"", fmt::to_string(fmt::join(words, ", ")), request,
                  runner(schedule, lifting_by(own.lift, own.lift_per_tile))};
}

}  // namespace fp8check
