// The keys that state a recipe's parameters. Each overrides that parameter of a named recipe.
#pragma once

#include "core/operation.h"
#include "quant/quantize.h"

namespace fp8check {

// Where a quantizer stands, which decides the keys that it takes.
enum class RecipeUse : uint8_t {
  quantizer,        // its codes and scales are outputs
  bounded_product,  // they go into a product, whose bound allows for codes that are open
  exact_product,    // they go into a product, and none may be open
  static_scale      // its codes are outputs, and its scales inputs
};

// `own`, and then those keys. All are optional.
std::vector<Key> with_recipe_keys(RecipeUse use, std::vector<Key> own = {});

// Those that a case sets.
Keys stated_recipe_keys(const Case& partial);

// The variants of a recipe under a case's keys, each once. Throws Error for a number out of range.
std::vector<Recipe> with_stated_keys(const Case& partial, const std::vector<Recipe>& variants,
                                     Dtype out);

// The unit whose div.full a named recipe is held to. It is null if the arch has no model, or if
// `division_ulps` says how far a division may be off.
const SpecialFunctions* modelled_divider(const Case& contract);

// The note of a verdict that passes by that unit's division.
constexpr std::string_view kDividesByDivFull =
    "the codes are those of div.full, and not of the reference's IEEE division";

// Why a recipe's parameters rule each other out; empty if they do not.
std::string contradiction_in(const Recipe& recipe);

// Whether a library takes this row for an input of this type, whatever its shape.
bool is_for_any_shape_of(const Recipe& recipe, Dtype in);

// The variants of a contract's `recipe` under its keys, from its x_dtype to `out`, the reference's
// first. Throws Error for keys that make no sense.
std::vector<Quantizer> stated_quantizers(const Case& complete, Scope scope, Dtype out);

}  // namespace fp8check
