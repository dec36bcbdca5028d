#include "ops/moe/contract.h"

#include <fmt/format.h>

#include "core/recipe_keys.h"

namespace fp8check {
namespace {

// An optional key, whose every other value is a freedom.
Key key_of_freedoms(const char* name, const Names& choices) {
  return {.name = name,
          .choices = choices,
          .optional = true,
          .freedoms = {choices.begin() + 1, choices.end()}};
}

}  // namespace

Names moe_recipes() {
  return {"vllm-cuda",   "vllm-triton",   "vllm-cuda-ue8m0", "vllm-triton-ue8m0",
          "sglang-cuda", "sglang-triton", "aiter-hip",       "aiter-triton-fused",
          "deepgemm",    "deepgemm-ue8m0"};
}

std::vector<Key> moe_keys(const Arch& arch) {
  Key second = key_of_freedoms("second_recipe", {"same", "vllm-cuda-fused", "aiter-asm"});
  std::ranges::copy(moe_recipes(), std::back_inserter(second.choices));
  return with_recipe_keys(
      RecipeUse::bounded_product,
      {{"x_dtype", {"bf16", "f16"}, "x"},
       {"w_dtype", dtype_choices(arch.e4m3, {Dtype::e4m3fn, Dtype::e4m3fnuz}), "w1"},
       {"recipe", moe_recipes()},
       {"weight_at", {"output", "input"}},
       key_of_freedoms("gate_up", {"rounded", "f32"}),
       key_of_freedoms("rounds", {"each", "last", "none"}),
       second,
       key_of_freedoms("result_rounds", {"last", "none", "first", "each"}),
       key_of_freedoms("sum", {"f32", "atomic", "atomic-slices"}),
       {"unit", {"any"}},
       {.name = "deterministic", .choices = {"true", "false"}, .freedoms = {"false"}}});
}

MoeRoundings moe_roundings(const Case& contract) {
  using enum MoeRoundings::Sum;
  const auto is = [&](const char* key, const char* value) { return key_is(contract, key, value); };
  MoeRoundings roundings;
  roundings.halves = !is("gate_up", "f32");
  if (is("rounds", "last")) roundings.activation = Rounds::last;
  if (is("rounds", "none")) roundings.activation = Rounds::none;
  roundings.unweighted = is("result_rounds", "first") || is("result_rounds", "each");
  roundings.weighted = !is("result_rounds", "first") && !is("result_rounds", "none");
  if (is("sum", "atomic")) roundings.sum = atomic;
  if (is("sum", "atomic-slices")) roundings.sum = atomic_slices;

  if (roundings.sum != f32 && !roundings.weighted) {
    throw Error(
        fmt::format("sum={} adds values of x's type, so it needs result_rounds=last or each",
                    contract.keys.at("sum")));
  }
  return roundings;
}

std::vector<Quantizer> moe_quantizers(const Case& contract) {
  return stated_quantizers(contract, Scope::group, dtype_key(contract, "w_dtype"));
}

MoeQuantizer second_quantizer(const Case& contract) {
  if (!contract.keys.contains("second_recipe") || key_is(contract, "second_recipe", "same")) {
    return {moe_quantizers(contract)};
  }
  const std::string& name = contract.keys.at("second_recipe");
  MoeQuantizer second;
  std::vector<Recipe> recipes;
  if (name == "aiter-asm") {
    // F * rcp(amax), and the rcp of that, lose 5 roundoffs at most, and an IEEE division 1.
    // On gfx942 aiter's single stage rounds bf16 ties away from zero. That needs no key: under
    // rounds=none the scale is known only to a few ULPs, so no result is known to lie on a tie.
    recipes = {{.name = "aiter-asm", .amax_floor = 1e-6F, .cast = Recipe::Cast::inverse}};
    second.error = 8 * kRoundoff;
  } else {
    recipes = find_recipe(name, Scope::group);
  }
  const Dtype in = dtype_key(contract, "x_dtype");
  for (const Recipe& recipe : recipes) {
    if (!is_for_any_shape_of(recipe, in)) continue;
    second.variants.emplace_back(recipe, in, dtype_key(contract, "w_dtype"));
  }
  return second;
}

}  // namespace fp8check
