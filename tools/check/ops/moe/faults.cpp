// Right and wrong mixtures of experts, and the diagnosis that tries the wrong ones.
#include "ops/gemm/faults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "core/random_data.h"
#include "faults/diagnosis.h"
#include "judge/comparison.h"
#include "ops/moe/cpu_kernel.h"
#include "ops/quant/faults.h"
#include "ops/quant/floor_faults.h"

namespace fp8check {
namespace {

// Each fault that is tried costs one token's work. A larger case is named once it is shrunk.
constexpr int64_t kMostWorkOfAToken = int64_t{1} << 23;
constexpr int64_t kCapacity = 16;  // of an expert that drops tokens

using Route = MoeKernel::Route;
using enum FaultKind;

// Each rounding that the contract has may be skipped, and each that it lacks may be made.
void add_rounding_faults(Faults<MoeKernel>& faults, const MoeRoundings& own) {
  using enum MoeKernel::Hook;
  using Sum = MoeRoundings::Sum;
  const auto add = [&](FaultKind kind, const char* id, const char* description,
                       MoeKernel::Hook hook) {
    faults.emplace_back(kind, id, description, &MoeKernel::hook, hook);
  };
  const auto change = [&]<class Value>(FaultKind kind, const char* id, const char* description,
                                       Value MoeRoundings::*member, Value value) {
    if (own.*member == value) return;
    faults.emplace_back(kind, id, description, &MoeKernel::misread,
                        [=](Moe& layer) { layer.roundings.*member = value; });
  };
  const FaultKind unrounded = skip_intermediate_round;
  const auto activation = &MoeRoundings::activation;
  add(halves_misplaced, "swapped", "the gate and the other half change places", halves_swapped);
  change(unrounded, "halves", "the first product is not rounded", &MoeRoundings::halves, false);
  change(double_round, "halves", "the first product is rounded", &MoeRoundings::halves, true);
  if (own.activation == Rounds::each) {
    change(unrounded, "silu", "the SiLU is not rounded", activation, Rounds::last);
    add(unrounded, "activation", "the activation is not rounded", activation_unrounded);
  } else {
    change(double_round, "activation", "the activation is rounded", activation, Rounds::last);
  }
  change(double_round, "silu", "the SiLU is rounded", activation, Rounds::each);
  change(unrounded, "fused", "neither the SiLU nor the activation is rounded", activation,
         Rounds::none);
  if (own.halves && own.activation == Rounds::each) {
    faults.emplace_back(unrounded, "all", "nothing is rounded between the products",
                        &MoeKernel::misread, [](Moe& layer) {
                          layer.roundings.halves = false;
                          layer.roundings.activation = Rounds::none;
                        });
  }
  const auto weighted = &MoeRoundings::weighted;
  if (own.sum == Sum::f32) {
    change(unrounded, "results", "an expert's results are not rounded", weighted, false);
  }
  change(double_round, "results", "an expert's weighted results are rounded", weighted, true);
  change(unrounded, "unweighted", "the results are not rounded before their weights",
         &MoeRoundings::unweighted, false);
  add(routing_weight, "other-product", "the weight goes on the other product",
      weight_on_other_product);
  if (!own.unweighted) {
    faults.emplace_back(routing_weight, "late", "the weight is applied after the rounding",
                        [](MoeKernel& kernel) {
                          kernel.misread = [](Moe& layer) { layer.roundings.unweighted = true; };
                          kernel.hook = weight_after_rounding;
                        });
  }
  if (!own.unweighted && own.weighted && own.sum == Sum::f32) {
    faults.emplace_back(routing_weight, "in-sum", "the weight is applied in the sum of the results",
                        &MoeKernel::misread, [](Moe& layer) {
                          std::swap(layer.roundings.unweighted, layer.roundings.weighted);
                        });
  }
  add(routing_weight, "rounded", "the weight is rounded to the type of x", weight_rounded);
  if (!own.weighted) return;
  faults.emplace_back(ties_away, "results", "a result's ties go away from zero",
                      &MoeKernel::rounding, Rounding::nearest_away);
  faults.emplace_back(truncation, "results", "an expert's results are truncated",
                      &MoeKernel::rounding, Rounding::toward_zero);
  if (own.sum == Sum::f32) {
    change(narrow_accumulator, "experts", "a token's results are added in the type of x",
           &MoeRoundings::sum, Sum::atomic);
  }
  change(narrow_accumulator, "slices", "each 128 of I is added to the output in the type of x",
         &MoeRoundings::sum, Sum::atomic_slices);
}

bool has_powers_of_two(const std::string& recipe) {
  return find_recipe(recipe, Scope::group).front().power != Recipe::Power::none;
}

void add_recipe_faults(Faults<MoeKernel>& faults, const Case& contract) {
  const std::string& own = contract.keys.at("recipe");
  const bool powers = has_powers_of_two(own);
  for (const std::string& recipe : moe_recipes()) {
    if (powers ? recipe + "-ue8m0" != own : recipe != own + "-ue8m0") continue;
    Keys keys = contract.keys;
    keys["recipe"] = recipe;
    const MoeQuantizer other{moe_quantizers(contract_like(contract, "moe", keys))};
    faults.emplace_back(other_recipe, "ue8m0",
                        powers ? "the activations' scales are not rounded to powers of two"
                               : "the activations' scales are rounded up to powers of two",
                        &MoeKernel::misread, [other](Moe& layer) { layer.quantizers.fill(other); });
  }
  if (!contract.keys.contains("second_recipe") || key_is(contract, "second_recipe", "same")) return;
  faults.emplace_back(unguarded_amax, "first-recipe",
                      "the second quantizer follows the first's recipe", &MoeKernel::misread,
                      [](Moe& layer) { layer.quantizers[1] = layer.quantizers[0]; });
}

void add_routing_faults(Faults<MoeKernel>& faults, int64_t topk) {
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       const decltype(MoeKernel::reroute)& change) {
    faults.emplace_back(kind, id, description, &MoeKernel::reroute, change);
  };
  add(routing_weight, "one", "the weights count as 1",
      [](Route& route, const auto&...) { route.weight = 1; });
  add(routing_weight, "reversed", "a token's weights are in reverse order",
      [topk](Route& route, const Moe& layer, int64_t token, int64_t slot, int64_t) {
        route.weight = static_cast<float>(layer.weights.value((token + 1) * topk - 1 - slot));
      });
  add(routing_weight, "small-skipped", "an expert whose weight is under 1e-6 is skipped",
      [](Route& route, const auto&...) {
        if (std::abs(route.weight) < 1e-6F) route.weight = 0;
      });
  add(routing_weight, "clamped", "the weights are at most 1",
      [](Route& route, const auto&...) { route.weight = std::min(route.weight, 1.0F); });
  add(scale_layout, "first-expert", "every expert takes the first one's scales",
      [](Route& route, const auto&...) { route.scales_of = 0; });
  add(expert_dropped, "capacity", fmt::format("an expert takes only {} tokens", kCapacity),
      [](Route& route, const Moe&, int64_t, int64_t, int64_t place) {
        if (place >= kCapacity) route.weight = 0;
      });
  for (int64_t chosen = topk - 1; chosen >= 0; --chosen) {
    add(expert_dropped, fmt::format("choice-{}", chosen),
        fmt::format("a token's choice {} is left out", chosen),
        [chosen](Route& route, const Moe&, int64_t, int64_t slot, int64_t) {
          if (slot == chosen) route.weight = 0;
        });
    for (const int step : {1, -1}) {
      const char* const side = step > 0 ? "after" : "before";
      add(wrong_expert, fmt::format("choice-{}-{}", chosen, side),
          fmt::format("a token's choice {} goes to the expert {}", chosen, side),
          [=](Route& route, const Moe& layer, int64_t, int64_t slot, int64_t) {
            const int64_t experts = std::ssize(layer.w1);
            if (slot == chosen) route = {(route.expert + experts + step) % experts, route.weight};
          });
    }
  }
}

// Of a GEMM's many faults, one of each of these kinds: the first here that the shape allows.
constexpr std::array kProductFaults{"scale-ignored.one.b",
                                    "scale-rounded-late.down.b",
                                    "scale-precision.bf16.b",
                                    "scale-layout.as-transposed.b",
                                    "scale-layout.first-row.b",
                                    "scale-layout.block-before.b",
                                    "scale-per-tile.32",
                                    "splitk-scale-restart.2",
                                    "scale-sanitized.floor.b",
                                    "k-tail-dropped.past-256",
                                    "k-tail-dropped.tile-32",
                                    "narrow-accumulator.sum-bf16.128",
                                    "narrow-accumulator.run-bf16.128",
                                    "flush-subnormal.codes.b",
                                    "fn-fnuz-swap.codes.b"};

void add_product_faults(Faults<MoeKernel>& faults, const Case& contract, size_t stage, int64_t n,
                        int64_t k) {
  const std::string weights = stage == 0 ? "w1" : "w2";
  const Case product = moe_product_contract(contract);
  const Gemm blank = gemm_operation_of(product).blank(product, {1, n, k});
  const Faults<GemmKernel> all = gemm_faults({blank, ScaleKind::any});
  std::set<FaultKind> kinds;
  for (const std::string id : kProductFaults) {
    const auto fault = std::ranges::find(all, id, &FaultInfo::id);
    if (fault == all.end() || !kinds.insert(fault->kind).second) continue;
    faults.emplace_back(
        fault->kind, weights + "-product", fault->description + ", in the product with " + weights,
        [stage, inject = fault->inject](MoeKernel& kernel) { inject(kernel.products[stage]); });
  }
  for (const Fault<QuantHooks>& fault : activation_faults(dtype_key(product, "a_dtype"), false)) {
    faults.emplace_back(fault.kind, weights + "-quantizer",
                        fault.description + ", in the quantizer before " + weights,
                        [=](MoeKernel& kernel) { fault.inject(kernel.quantizers[stage]); });
    // The default recipe allows both.
    if (fault.kind == reciprocal_multiply) faults.back().keys = {{"cast_by", "divide"}};
  }
  for (const Fault<QuantHooks>& fault : floor_faults(weights + "-")) {
    faults.push_back(fault.within<MoeKernel>(
        [stage](MoeKernel& kernel) -> QuantHooks& { return kernel.quantizers[stage]; }));
    faults.back().description += ", in the quantizer before " + weights;
  }
}

Faults<MoeKernel> moe_faults(const FaultSite& site) {
  const Shape& shape = site.shape;
  Faults<MoeKernel> faults;
  add_rounding_faults(faults, moe_roundings(site.contract));
  add_recipe_faults(faults, site.contract);
  add_routing_faults(faults, shape[4]);
  add_product_faults(faults, site.contract, 0, 2 * shape[2], shape[1]);
  add_product_faults(faults, site.contract, 1, shape[1], shape[2]);
  return faults;
}

// These mutants are slow, so only one of each kind has a triggered form.
std::vector<MutantConfig> moe_configs(const std::string& /*operation*/) {
  const Shape shape{18, 256, 256, 4, 3};
  const Names triggered{"skip-intermediate-round.silu",     "routing-weight.late",
                        "expert-dropped.choice-2",          "wrong-expert.choice-2-before",
                        "narrow-accumulator.w1-product",    "scale-layout.w1-product",
                        "scale-ignored.w1-quantizer",       "scale-rounded-late.w1-quantizer",
                        "flush-subnormal.w1-quantizer",     "scale-precision.w2-product",
                        "scale-per-tile.w2-product",        "splitk-scale-restart.w2-product",
                        "k-tail-dropped.w2-product",        "fn-fnuz-swap.w2-product",
                        "ties-away.w2-quantizer",           "truncation.w2-quantizer",
                        "reciprocal-multiply.w2-quantizer", "unguarded-amax.w2-quantizer",
                        "amax-wrong-set.w2-quantizer"};
  const std::vector tokens{Trigger::slice("token", 0, 16, 17)};
  std::vector<MutantConfig> all{
      {"gfx950", {}, {shape}},
      {"gfx950", {}, {shape}, triggered, {}, tokens, MutantConfig::Forms::triggered}};
  // The other faults must still be caught under the freedoms: all of them where there are most,
  // and elsewhere those that are nearest to each.
  const Exclusion no_ties{
      Exclusion::Why::equivalent,
      {"ties-away.w2-quantizer", "reciprocal-multiply.w2-quantizer", "ties-away.results"},
      "an unrounded activation and its scale are known to some ULPs, and so is a tie"};
  const Exclusion few_tokens{
      Exclusion::Why::equivalent, {"expert-dropped.capacity"}, "no expert has 16 tokens"};
  const Shape small{6, 256, 256, 3, 3};
  const Names roundings{"skip-intermediate-round", "double-round", "routing-weight",
                        "narrow-accumulator"};
  const MoeLibraries libraries;
  all.insert(all.end(),
             {{"gfx950", libraries.aiter_one_stage, {small}, {}, {no_ties, few_tokens}},
              {"gfx950", libraries.aiter_ck, {small}, roundings},
              {"gfx950", libraries.vllm_deepgemm, {small}, roundings},
              {"gfx950", libraries.vllm_fused, {small}, {"unguarded-amax", "double-round"}}});
  return all;
}

MoeKernel base_moe(const FaultSite& /*site*/, Needs /*needs*/, Random /*random*/) {
  return {{GemmKernel{exact_stand_in()}, GemmKernel{exact_stand_in()}}};
}

// Where a bound leaves an element several codes, a mutant need not give the kernel's.
std::optional<Candidate> candidate_of(const FaultInfo& fault, const Tensor& row, const Tensor& out,
                                      int64_t first, const std::vector<bool>& wrong) {
  std::array<int64_t, 2> counts{};  // of the right elements, and of the wrong
  std::array<int64_t, 2> missed{};
  for (int64_t j = 0; j < row.size(); ++j) {
    const size_t sort = wrong[first + j] ? 1 : 0;
    ++counts[sort];
    missed[sort] += ulp_distance(out.dtype(), row.code(j), out.code(first + j)) == 0 ? 0 : 1;
  }
  if (missed[1] > counts[1] / 8) return std::nullopt;
  return Candidate{fault.kind, fault.description, missed[0] > counts[0] / 8 ? 1 : 0};
}

CpuKernel right_moe(const Operation& operation, Random random) {
  Request request = draw_request(operation, random);
  const int experts = random.between(1, 4);
  const Shape shape{random.between(1, 6), kMoeBlock * one_of<int>(random, {1, 1, 2, 3}),
                    kMoeBlock * one_of<int>(random, {1, 1, 2, 3}), experts,
                    random.between(1, experts)};
  request.shapes = {shape_text(shape)};
  const Case product = moe_product_contract(contract_of(request));
  MoeKernel kernel{
      {random_gemm_kernel(product, random.fork(0)), random_gemm_kernel(product, random.fork(1))},
      random.bits(),
      random.below(2) == 0,
      random.below(2) == 0,
      kMoeBlock * random.between(1, 2)};
  // Half of the kernels can be replayed, but for the tokens or experts that take other products.
  kernel.other_products = kernel.products;
  if (random.below(2) == 0) {
    for (GemmKernel& own : kernel.products) {
      own = {.unit = own.unit, .run_length = own.run_length, .scaling = own.scaling};
    }
    kernel.other_products[random.below(2)] = random_gemm_kernel(product, random.fork(2));
    kernel.takes_others = [by_expert = random.below(2) == 0, one = random.below(3)](
                              int64_t token, int64_t expert) {
      return (by_expert ? expert : token) % 3 == one;
    };
  }
  if (key_is(contract_of(request), "second_recipe", "aiter-asm")) {
    // Each of its two reciprocals is an ULP off.
    const float toward = one_of(random, {0.0F, INFINITY});
    kernel.quantizers[1].scaling = [toward](const QuantCall& call, int64_t block) {
      const float factor = call.quantizer.range() * std::nextafter(1 / call.floored(block), toward);
      return Scaling{std::nextafter(1 / factor, toward == 0 ? INFINITY : 0), factor, false};
    };
  }
  return {kernel.products[0].unit.name + ", then " + kernel.products[1].unit.name, request,
          runner_of(kernel)};
}

// The keys under which one token of a failed case is right: other recipes, and libraries'
// contracts.
std::vector<Keys> keys_that_fit(const Case& failed, int64_t token) {
  const Operation& operation = find_operation("moe");
  std::optional<Case> one = operation.cropped(failed, 0, token, 1);
  if (!one) return {};
  one->tensors["out"] = part_of(failed.tensors.at("out"), 0, token, 1);
  // A library has a recipe with powers of two and one without, and that is the likeliest mistake.
  Names recipes = moe_recipes();
  const std::string& own = failed.keys.at("recipe");
  std::ranges::stable_partition(recipes, [&](const std::string& recipe) {
    return recipe.starts_with(own) || own.starts_with(recipe);
  });
  std::vector<Keys> all;
  for (const std::string& recipe : recipes) all.push_back({{"recipe", recipe}});
  std::ranges::copy(MoeLibraries().all(), std::back_inserter(all));
  std::erase_if(all, [&](const Keys& keys) {
    Case other = *one;
    for (const auto& [key, value] : keys) other.keys[key] = value;
    try {
      return other.keys == failed.keys || operation.judge(other).status == Status::fail;
    } catch (const Error&) {
      return true;  // they contradict the keys that are set
    }
  });
  return all;
}

// Tries each fault on the token with the most wrong elements.
void diagnose_moe(const Case& failed, Verdict& verdict) {
  if (verdict.maps.empty()) return;
  const std::vector<bool>& wrong = verdict.maps.front().wrong;
  const Tensor& out = failed.tensors.at("out");
  const Shape shape = find_operation("moe").lengths(failed);
  const int64_t hidden = shape[1];
  std::vector<int64_t> counts(shape[0]);
  for (int64_t i = 0; i < out.size(); ++i) counts[i / hidden] += wrong[i] ? 1 : 0;
  const int64_t token = std::ranges::max_element(counts) - counts.begin();
  const Moe layer = layer_of(failed);
  const std::vector<int64_t> experts = integers_in(part_of(layer.ids, 0, token, 1));
  verdict.where =
      fmt::format("token {}, the worst, takes the experts {}", token, fmt::join(experts, ", "));
  if (verdict.altered) return;  // its notes say how the token was changed
  const bool is_cut = layer.roundings.sum == MoeRoundings::Sum::atomic_slices;
  const int64_t products = is_cut ? 2 + shape[2] / kMoeBlock : 3;
  if (products * hidden * shape[2] * shape[4] > kMostWorkOfAToken) return;

  const GemmKernel product{default_unit(moe_product_contract(failed))};
  const Faults<MoeKernel> faults = moe_faults({failed, shape});
  const std::vector<Candidate> candidates = find_candidates(std::ssize(faults), [&](int64_t i) {
    const MoeKernel kernel = faults[i].applied_to({{product, product}});
    return candidate_of(faults[i], kernel.run(layer, token, 1), out, token * hidden, wrong);
  });
  verdict.suggested_keys = keys_that_fit(failed, token);
  // A scale of one is a power of two too, and gives the same codes until they leave their range.
  const bool powers = has_powers_of_two(failed.keys.at("recipe"));
  const auto differs_in_powers = [&](const Keys& keys) {
    return keys.contains("recipe") && has_powers_of_two(keys.at("recipe")) != powers;
  };
  const auto fit = std::ranges::find_if(verdict.suggested_keys, differs_in_powers);
  if (fit != verdict.suggested_keys.end() &&
      (candidates.empty() || std::ranges::count(candidates, scale_ignored, &Candidate::kind) > 0)) {
    return add_fault(verdict, other_recipe,
                     fmt::format("this case cannot tell, but the worst token fits the recipe {}",
                                 fit->at("recipe")));
  }
  std::vector<uint64_t> codes;
  for (int64_t i = token * hidden; i < (token + 1) * hidden; ++i) {
    if (wrong[i]) codes.push_back(out.code(i));
  }
  rank_candidates(candidates, codes, verdict);
}

}  // namespace

const FaultModel& moe_fault_model() {
  static const FaultModel model =
      fault_model<MoeKernel>({moe_faults, moe_configs, base_moe, right_moe, diagnose_moe});
  return model;
}

}  // namespace fp8check
