// The recipes that a quantizer may follow: the named ones, and with none declared, those too under
// another floor or another way to divide.
#pragma once

#include <cmath>

#include "ops/quant/contract.h"

namespace fp8check {

// The largest floor on amax that is fitted: that of vllm-cuda by token.
constexpr float kMostFittedFloor = 0x1p-9F;

struct TriedRecipe {
  Quantizer quantizer;
  RecipeChoice choice;
};

// The named ones come first. Any floor is read off `scales`, which are the kernel's, unpacked.
std::vector<TriedRecipe> recipes_to_try(const QuantContract& contract, const Tensor& scales);

// Adds a choice, unless an earlier one that stands for the same keys is there.
void add_choice(std::vector<RecipeChoice>& choices, RecipeChoice choice);

// Of those that are not NaN; Inf if there is none.
float least_scale_in(const Tensor& scales);

// The quantizer with the floor of fewest digits under which a block of zeros gets `scale`, and the
// keys of that floor. Empty if no floor gives it.
std::optional<TriedRecipe> with_floor_giving(const Quantizer& quantizer, float scale);

// Whether no floor or other guard acts on a block with this amax after any scale_ub, or a larger
// one.
bool is_above_guards(const Quantizer& quantizer, float amax);

// The same for a static scale: no finite input becomes NaN under it.
inline bool is_usable(float scale) { return std::isnormal(scale) && std::isnormal(1 / scale); }

// Two quantizers for which this is equal do the same to finite blocks: to all of them, or with
// `above_guards` to those of which one of the two above holds.
Recipe finite_part_of(const Quantizer& quantizer, bool above_guards);

}  // namespace fp8check
