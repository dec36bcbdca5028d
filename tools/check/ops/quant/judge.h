// Judging a quantizer: how well its outputs follow a recipe, and whether finite input stays finite.
#pragma once

#include <bit>

#include "fast/parallel.h"
#include "judge/comparison.h"
#include "ops/quant/open_recipe.h"

namespace fp8check {

// The elements of a block.
fast::Tile tile_of(const Blocks& blocks, int64_t block);

// The tensors of a case.
struct QuantOutputs {
  QuantOutputs(const QuantContract& contract, const Case& judged);
  // For a quantizer inside another kernel, whose outputs nobody sees. `x` holds values of `type`.
  QuantOutputs(const Tensor& values, Dtype type, const Blocks& cut, std::optional<float> scale);

  Tensor x, codes;
  Blocks blocks;
  std::vector<Amax> amaxes;
  Dtype in;  // this and the next two are the contract's
  float amax_limit = INFINITY;
  Layout layout = Layout::row_major;
  std::optional<float> given;  // the static scale
  Tensor stored;               // `out_scale`; empty if a static quantizer has none
  Tensor scales;               // unpacked, as f32 or e8m0

  [[nodiscard]] float input(int64_t index) const {
    if (x.dtype() == Dtype::f16) return static_cast<float>(x.value(index));
    const auto code = static_cast<uint32_t>(x.code(index));
    return std::bit_cast<float>(x.dtype() == Dtype::bf16 ? code << 16 : code);
  }
  [[nodiscard]] bool is_finite(int64_t block) const {
    return !amaxes[block].nan && std::isfinite(amaxes[block].value);
  }
  [[nodiscard]] bool has_scale(int64_t block, float scale) const;
  // Calls visit(index) for each element of a block, until it returns false.
  bool all_in(int64_t block, const std::function<bool(int64_t)>& visit) const;
};

// The code of a scale in `out_scale`.
uint32_t scale_code(Dtype dtype, float scale);

struct RecipeFit {
  // The first compares the scales, and the second the codes under them. With `to_the_end` false,
  // they may stop at the first that is wrong. `skips_non_finite` leaves out blocks with NaN or Inf.
  RecipeFit(const QuantOutputs& outputs, const Quantizer& tried, bool to_the_end,
            bool skips_non_finite = false);
  void compare_codes(const QuantOutputs& outputs, bool to_the_end);

  [[nodiscard]] bool fits() const { return wrong_scales.empty() && wrong_codes.empty(); }

  Quantizer quantizer;
  bool only_finite;
  std::vector<Scaling> scalings;  // the legal one that each block shows, or else the expected one
  std::vector<int64_t> wrong_scales, wrong_codes;  // ascending
  int64_t free_codes = 0;                          // legal, but not the expected ones
};

// The first variant of each recipe that fits.
std::vector<RecipeFit> fitting(const QuantOutputs& outputs,
                               const std::vector<Quantizer>& quantizers);
Names names_of(const std::vector<RecipeFit>& fits);

// One of `tried` that every finite block follows.
struct FiniteFit {
  const TriedRecipe* recipe;
  int64_t free_codes;
};
std::vector<FiniteFit> fitting_finite_blocks(const QuantOutputs& outputs,
                                             const std::vector<TriedRecipe>& tried);

// The allowed recipes, and the nearest fitted one if it is nearer than they are.
std::vector<Quantizer> likely_quantizers(const QuantContract& contract,
                                         const QuantOutputs& outputs);

// Those with the fewest wrong scales in a sample come first, and of them the fewest wrong codes.
std::vector<Quantizer> by_nearness(const QuantOutputs& outputs,
                                   const std::vector<Quantizer>& quantizers);

// Any legal code counts as 0 ULP from the recipe.
void compare_code(Comparison& comparison, int64_t index, Dtype dtype, uint64_t got,
                  const LegalCodes& legal);

bool has_non_finite(const Tensor& codes);

// With no recipe declared, a block whose inputs are all finite may hold no NaN or Inf, unless a key
// declares its cause. This gives the failure if one does. The outputs follow `choices`.
std::optional<Verdict> finite_input_failure(const QuantContract& contract,
                                            const QuantOutputs& outputs,
                                            const std::vector<RecipeChoice>& choices);

// The RMS distance of code * scale from x, over the RMS of x, wherever x is finite.
double quantization_error(const QuantOutputs& outputs);

// Against the declared recipe, or else against each recipe, and then finite input must stay finite.
Verdict judge_quantizer(const Case& judged);

}  // namespace fp8check
