// Which faults get mutants under which contracts, and right quantizers.
#include <fmt/format.h>

#include "core/random_data.h"
#include "core/recipe_keys.h"
#include "ops/quant/faults.h"

namespace fp8check {
namespace {

Names operator+(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Keys with_recipe(const char* name, Keys keys = {}) {
  keys["recipe"] = name;
  return keys;
}

// Of the shapes of `quick`, only the tall ones are ragged in every way. Only row-major scales of
// groups have the rows of their codes, so that a slice of rows can be taken of both.
std::vector<Trigger> quant_triggers(bool scales_by_row) {
  constexpr Needs kBoth = kRaggedRows | kSeveralRows;
  std::vector<Trigger> all{Trigger::range("M", 1, 1).hiding(kBoth),
                           Trigger::range("M", 2, 16).hiding(kRaggedRows),
                           Trigger::range("M", 17, 64).hiding(kRaggedRows),
                           Trigger::range("M", 128, INT32_MAX),
                           Trigger::range("M", 256, INT32_MAX).hiding(kRaggedRows),
                           Trigger::tile(16, 32, 1, 1).hiding(kBoth),
                           Trigger::tile(16, 32, -1, -1).hiding(kBoth)};
  if (scales_by_row) all.push_back(Trigger::slice("rows", 0, 16, 47).hiding(kBoth));
  return all;
}

// A kernel that follows a recipe which the contract does not declare.
MutantConfig following(const char* recipe, MutantConfig config) {
  config.recipe = recipe;
  return config;
}

std::vector<MutantConfig> quant_configs(const std::string& operation) {
  using enum Exclusion::Why;
  const Exclusion no_overflow{
      equivalent,
      {"no-saturate"},
      "under a dynamic scale of amax / FP8_MAX or more, nothing finite overflows"};
  const Names ties{"ties-away", "ties-toward-zero", "ties-up"};
  const Names casts{"ties-away", "double-round.f16", "double-round.bf16", "flush-subnormal.values"};
  // A few faults of each stage. The second list is for a recipe that has a floor.
  const Names few = casts + Names{"amax-wrong-set.last", "amax-wrong-set.first", "lane-of-32",
                                  "scale-off-by-ulp.high"};
  const Names floored = few + Names{"unguarded-amax.only-zero"};
  const MutantConfig unguarded =
      following("deepseek-v3.1", {"sm_90", {}, {}, {"unguarded-amax.no-floor"}});
  const Keys vllm = with_recipe("vllm-cuda");
  const Keys f32{{"x_dtype", "f32"}};
  const Keys packed{{"out_scale_layout", "packed-ue8m0"}};
  if (operation == "quant-group") {
    const Exclusion other_recipes{equivalent,
                                  {"reciprocal-multiply", "amax-wrong-set.nan-taken",
                                   "unguarded-amax.one", "double-round.8-bits"},
                                  "with no recipe declared, these are some library's own"};
    const Names floors{"floor-wrong.swapped", "floor-wrong.other-floor"};
    const Exclusion fitted{equivalent, floors, "a floor that the whole run shares is fitted"};
    const Keys stated{{"floor", "0.01"},       {"floor_on", "amax"},  {"fp8_max", "240"},
                      {"scale_by", "inverse"}, {"cast_by", "divide"}, {"nan_amax", "ignored"},
                      {"nan_code", "zero"},    {"inf_code", "nan"},   {"division_ulps", "0"}};
    const Keys loose{{"division_ulps", "2"},
                     {"flush", "true"},
                     {"clamp", "false"},
                     {"nan_code", "any"},
                     {"inf_code", "any"}};
    const Keys transposed{{"group", "64"}, {"out_scale_layout", "transposed"}};
    const Keys aligned{{"out_scale_layout", "tma-aligned"}, {"x_dtype", "f16"}};
    const Keys e5m2{{"out_dtype", "e5m2"}, {"x_dtype", "f32"}};
    const Names fnuz{"fnuz-negative-zero", "fn-fnuz-swap", "range-wrong"};
    return {
        {"sm_90", vllm, {}, {}, {no_overflow}, quant_triggers(true)},
        following(
            "aiter-hip",
            {"gfx950", {}, {}, {}, {no_overflow, other_recipes, fitted}, quant_triggers(true)}),
        following(
            "aiter-hip",
            {"gfx950", {}, {}, floors, {}, quant_triggers(true), MutantConfig::Forms::triggered}),
        following("aiter-hip", {"gfx950", {{"floor", "1e-10"}, {"floor_on", "amax"}}, {}, floors}),
        following("vllm-cuda",
                  {"sm_90",
                   stated,
                   {{6, 384}},
                   floored + Names{"floor-wrong", "range-wrong", "nan-miscast", "nan-taken",
                                   "scale-divide", "reciprocal-multiply.reciprocal"}}),
        {"sm_90",
         with_recipe("vllm-cuda", loose),
         {{6, 384}},
         floored + Names{"floor-wrong", "nan-taken"}},
        {"sm_90", vllm, {{6, 384}}, {}, {no_overflow}},
        {"sm_90",
         with_recipe("vllm-triton", f32),
         {},
         ties + Names{"truncation", "double-round.f16", "double-round.bf16", "narrow-intermediate",
                      "scale-off-by-ulp"}},
        {"gfx942", vllm, {}, ties + fnuz, {}, quant_triggers(true)},
        {"gfx942",
         with_recipe("aiter-hip", transposed),
         {},
         fnuz + Names{"reciprocal-multiply", "scale-layout"}},
        {"sm_90",
         with_recipe("deepgemm", aligned),
         {{5, 300}},
         {"amax-wrong-set", "k-tail-dropped", "tail-scale", "scale-layout", "nan-miscast"}},
        {"sm_100",
         with_recipe("deepgemm-ue8m0", packed),
         {},
         {"e8m0-exponent-off", "scale-rounded-late", "scale-layout", "scale-pack-spill.unrounded",
          "tail-scale"}},
        {"sm_90",
         with_recipe("transformer-engine", e5m2),
         {},
         casts + Names{"zero-sign-lost.all", "unguarded-amax.overflow", "reciprocal-multiply"}}};
  }
  if (operation == "quant-mx") {
    const Exclusion same_exponent{
        equivalent,
        {"amax-wrong-set.last-bit"},
        "the last bit of amax does not change the floor of its logarithm"};
    const Keys swizzled{{"x_dtype", "f32"}, {"out_scale_layout", "swizzle-128x4"}};
    return {{"gfx950", with_recipe("mx-floor", f32), {}, {}, {same_exponent}},
            {"sm_100",
             with_recipe("mx-rceil", swizzled),
             {},
             {"e8m0-exponent-off", "e8m0-end-codes", "scale-layout"},
             {},
             quant_triggers(false)},
            {"sm_100",
             with_recipe("torchao-even", packed),
             {},
             {"scale-pack-spill", "amax-wrong-set.nan-missed", "no-saturate"},
             {},
             quant_triggers(false)},
            following("mx-rceil", {"sm_100",
                                   {{"inf_code", "saturated"}},
                                   {{8, 256}},
                                   {"nan-miscast.inf", "ties-away", "floor-wrong.high",
                                    "floor-wrong.flat", "odd-rows"}}),
            following("aiter-hip-ue8m0", {"gfx950",
                                          {{"out_scale_layout", "aiter-shuffle"}},
                                          {},
                                          {"ties-away", "lane-of-32", "scale-layout",
                                           "scale-rounded-late", "tail-scale"}})};
  }
  if (operation == "quant-token") {
    return {{"sm_90", vllm, {}, {}, {no_overflow}},
            {"gfx942",
             with_recipe("vllm-cuda", {{"scale_ub", "1200"}}),
             {},
             {"scale-ignored.scale-ub", "no-saturate", "fnuz-negative-zero"},
             {},
             quant_triggers(true)},
            {"cpu", with_recipe("fms-linear"), {}, {"skip-intermediate-round", "nan-missed"}},
            following("aiter-torch",
                      {"gfx950", {}, {}, few + Names{"zero-sign-lost.all", "amax-wrong-set.next"}}),
            unguarded};
  }
  if (operation == "quant-block") {
    const Names blocks = floored + Names{"amax-wrong-set.next"};
    return {{"sm_90",
             with_recipe("deepgemm"),
             {},
             blocks + Names{"zero-sign-lost.all", "last-row", "tail-scale", "scale-layout",
                            "scale-rounded-late"}},
            following("vllm-cuda", {"gfx942",
                                    {{"group", "32"}},
                                    {},
                                    blocks + Names{"fnuz-negative-zero"},
                                    {},
                                    quant_triggers(false)}),
            unguarded};
  }
  return {{"sm_90",
           with_recipe("sglang-triton"),
           {},
           floored + Names{"zero-sign-lost.all", "lane-of-8", "lane-of-2", "amax-wrong-set.tail",
                           "last-row", "k-tail-dropped"}},
          {"gfx942", with_recipe("vllm-cuda", {{"static", "true"}})},
          following("vllm-cuda", {"sm_90", {{"static", "true"}}, {}, {"no-saturate.all"}}),
          unguarded};
}

QuantKernel base_quantizer(const FaultSite& site, Needs /*needs*/, Random /*random*/) {
  const QuantContract contract(site.contract);
  return {contract.variants_of(contract.declared.value_or(site.recipe)).front()};
}

bool casts_both_ways(const QuantContract& contract) {
  const std::vector<Quantizer> variants = contract.variants_of(contract.usual);
  return contract.declared && variants.front().recipe().cast != variants.back().recipe().cast;
}

// The diagnosis tries every recipe, and so needs no fault for another one.
Faults<QuantKernel> tested_quant_faults(const FaultSite& site) {
  const QuantContract contract(site.contract);
  Faults<QuantKernel> faults;
  for (const auto& fault : quant_faults(contract, base_quantizer(site, 0, Random(0)).quantizer)) {
    faults.push_back(fault.within<QuantKernel>(&QuantKernel::hooks));
    if (fault.id == "reciprocal-multiply.reciprocal" && casts_both_ways(contract)) {
      faults.back().keys = {{"cast_by", "divide"}};
    }
  }
  if (!contract.declared || contract.powers_only || contract.is_static) return faults;
  const std::vector<Quantizer> others = contract.variants_of("deepgemm-ue8m0");
  if (others.empty()) return faults;
  faults.emplace_back(FaultKind::other_recipe, "ue8m0", "it follows deepgemm-ue8m0",
                      &QuantKernel::quantizer, others.front(), kCertainElements);
  return faults;
}

constexpr int kFiniteCodes = 0x7C;  // those below this are numbers in every FP8 format

// A right quantizer takes some of the freedoms that docs/bounds.md lists.
struct Freedoms {
  enum class Division : uint8_t { as_written, ieee, reciprocal } division;
  int error;  // of an approximate reciprocal, in ULPs
  bool flushes, overflows, spreads_nan, real_log2;
  uint32_t any_code;
};

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }

Scaling scaling_with(const Freedoms& takes, const QuantCall& call, int64_t block) {
  const Recipe& recipe = call.quantizer.recipe();
  Scaling scaling = call.edited(block, [&](Recipe& own) {
    if (takes.spreads_nan) own.nan_amax = Recipe::NanAmax::spreads;
  });
  if (call.data.given) return scaling;
  if (takes.real_log2 && std::isnormal(scaling.scale)) {
    const float scale = std::exp2(std::ceil(std::log2(call.unrounded(block).scale)));
    if (std::isnormal(scale)) scaling = call.quantizer.given(scale);
  }
  if (takes.flushes && std::fpclassify(scaling.scale) == FP_SUBNORMAL) {
    return recipe.least == Recipe::Least::factor_is_zero ? Scaling{0, 0, false}
                                                         : call.quantizer.given(0);
  }
  return scaling;
}

float scaled_with(const Freedoms& takes, const Recipe& recipe, float x, const Scaling& scaling) {
  const float factor = scaling.divides ? 1 / scaling.operand : scaling.operand;
  const bool exact = std::bit_cast<uint32_t>(scaling.operand) << 9 == 0;
  if (takes.division == Freedoms::Division::as_written || exact || !std::isnormal(factor) ||
      !std::isnormal(scaling.operand)) {
    return scaling.apply(x);
  }
  if (takes.division == Freedoms::Division::ieee) {
    return recipe.cast == Recipe::Cast::inverse ? scaling.apply(x) : x / scaling.scale;
  }
  return x * std::bit_cast<float>(std::bit_cast<int32_t>(factor) + takes.error);
}

uint32_t code_with(const Freedoms& takes, const QuantCall& call, int64_t index,
                   const Scaling& scaling) {
  const Quantizer& quantizer = call.quantizer;
  const float x = call.data.input(index);
  const Recipe& recipe = quantizer.recipe();
  if (std::isinf(x) && recipe.inf_code == Recipe::InfCode::unspecified) return takes.any_code;
  if (std::isinf(x) && recipe.fixes_inf()) return quantizer.code(x, scaling);
  const float y = scaled_with(takes, recipe, takes.flushes ? flushed(x) : x, scaling);
  if (!std::isnan(y)) {
    const float limit = takes.overflows ? INFINITY : quantizer.limit();
    return nearest_code(quantizer.out(), std::clamp(y, -limit, limit));
  }
  if (recipe.nan_code == Recipe::NanCode::unspecified) return takes.any_code;
  return quantizer.nan_code() |
         (recipe.nan_code == Recipe::NanCode::nan ? takes.any_code & 0x80 : 0);
}

// Whether it divides a block by a scale of zero, or by one with no reciprocal, and keeps the NaN.
bool makes_nan_of_tiny_blocks(const Quantizer& quantizer) {
  const auto gives_nan = [&](float amax) {
    const Scaling scaling = quantizer.scaling({amax});
    const bool flushes = quantizer.recipe().flushes && !std::isnormal(scaling.scale);
    return flushes || std::isnan(scaling.apply(0));
  };
  return quantizer.recipe().nan_code == Recipe::NanCode::nan &&
         std::ranges::any_of(std::array{0.0F, 1e-44F, 1e-40F, 1e-37F}, gives_nan);
}

// False if the other keys make no sense without it.
bool drop_recipe(Request& request) {
  Request open = request;
  open.keys.erase("recipe");
  try {
    contract_of(open);
  } catch (const Error&) {
    return false;
  }
  request = open;
  return true;
}

// With a floor and divisions that need no key.
Quantizer with_fitted_parts(const QuantContract& contract, const Quantizer& named, Random& random,
                            std::string& description) {
  Recipe recipe = named.recipe();
  const auto draws = [&](const char* key) { return !contract.states(key) && random.below(2) == 0; };
  if (draws("scale_by") && recipe.form != Recipe::Form::invert) {
    recipe.form = one_of(random, {Recipe::Form::divide, Recipe::Form::multiply});
  }
  if (draws("cast_by") && recipe.cast != Recipe::Cast::inverse &&
      recipe.power == Recipe::Power::none) {
    recipe.cast = one_of(random, {Recipe::Cast::divide, Recipe::Cast::reciprocal});
  }
  if (contract.fits_floor() && contract.takes_any_floor(recipe)) {
    const auto floor = static_cast<float>((1 + random.uniform()) * pow2(random.between(-60, -12)));
    recipe.least = Recipe::Least::nothing;
    recipe.amax_floor = 0;
    recipe.scale_floor = floor / named.range();
    if (random.below(2) == 0 || !contradiction_in(recipe).empty()) {
      recipe.amax_floor = floor;
      recipe.scale_floor = 0;
    }
  }
  description +=
      fmt::format("floors of {} on amax and {} on the scale, forms {} and {}, ", recipe.amax_floor,
                  recipe.scale_floor, static_cast<int>(recipe.form), static_cast<int>(recipe.cast));
  return makes_nan_of_tiny_blocks(named.with(recipe)) ? named : named.with(recipe);
}

CpuKernel right_quantizer(const Operation& operation, Random random) {
  const Case contract = random_quantizer_contract(operation.name(), random);
  CpuKernel kernel{"", request_of(contract.kernel, contract.arch, contract.keys), {}};
  kernel.run = runner_of(random_quantizer(QuantContract(contract), random, kernel));
  return kernel;
}

}  // namespace

QuantKernel random_quantizer(const QuantContract& contract, Random& random, CpuKernel& kernel) {
  const Quantizer named = one_of(random, contract.as_judged(contract.allowed()));
  const bool declares = random.below(2) == 0 || makes_nan_of_tiny_blocks(named) ||
                        !contract.needs_no_name(named.recipe()) || !drop_recipe(kernel.request);
  const Quantizer quantizer = declares || random.below(3) == 0
                                  ? named
                                  : with_fitted_parts(contract, named, random, kernel.description);
  const Recipe& recipe = quantizer.recipe();
  const auto maybe = [&](bool allowed) { return random.below(2) == 0 && allowed; };
  const Freedoms takes{
      static_cast<Freedoms::Division>(recipe.approximate > 0 ? random.below(3) : 0),
      random.between(-recipe.approximate, recipe.approximate),
      maybe(recipe.flushes),
      maybe(!recipe.clamps && declares),
      maybe(recipe.nan_amax == Recipe::NanAmax::unspecified),
      maybe(recipe.power == Recipe::Power::up_by_log),
      static_cast<uint32_t>(random.below(declares ? 256 : kFiniteCodes))};
  const Shape shape = draw_matrix_shape(random, contract.height > 1 ? 150 : 20,
                                        contract.needs_whole_groups() ? contract.width : 1);
  kernel.request.shapes = {shape_text(shape)};
  kernel.description += fmt::format(
      "recipe {}{}, division {} off by {}, flushing {}, overflowing {}, spreading NaN "
      "{}, libm's log2 {}",
      recipe.name, recipe.divider == nullptr ? "" : " by div.full",
      static_cast<int>(takes.division), takes.error, takes.flushes, takes.overflows,
      takes.spreads_nan, takes.real_log2);
  return {quantizer, {std::bind_front(scaling_with, takes), std::bind_front(code_with, takes)}};
}

Case random_quantizer_contract(const std::string& operation, Random& random) {
  const Arch arch = one_of(random, all_archs());
  const std::vector<Key> keys = find_operation(operation).keys(arch);
  const bool states = random.below(2) == 0;
  while (true) {
    Case contract{"", operation, arch.name, {{"recipe", one_of(random, recipe_names())}}, {}, {}};
    for (const Key& key : keys) {
      const bool is_parameter = key.optional && key.name != "scale_ub";
      const bool is_drawn = is_parameter ? states && random.below(5) == 0 : random.below(2) == 0;
      if (key.name == "recipe" || !is_drawn) continue;
      Names values = key.name == "scale_ub" ? Names{"37.5"} : key.choices;
      if (key.name == "floor") values = values + Names{"1e-30", "1e-12", "3e-6", "0.001", "0.05"};
      if (key.name == "fp8_max") values = values + Names{"127", "200", "224", "240"};
      contract.keys[key.name] = one_of(random, values);
    }
    try {
      return with_complete_contract(contract);
    } catch (const Error&) {
      continue;  // these keys rule each other out
    }
  }
}

const FaultModel& quant_fault_model() {
  static const FaultModel model = fault_model<QuantKernel>(
      {tested_quant_faults, quant_configs, base_quantizer, right_quantizer, diagnose_quantizer});
  return model;
}

}  // namespace fp8check
