// A quantizer's contract, read from its keys.
#pragma once

#include "core/operation.h"
#include "quant/layout.h"
#include "quant/quantize.h"

namespace fp8check {

// Optional; "any" is as good as leaving it out.
Key recipe_key();
std::optional<std::string> declared_recipe(const Case& partial);

// The input `scale`, of a quantizer that does not compute its own.
TensorDeclaration static_scale(const Case& complete, KeyValue only_if);

struct QuantContract {
  // Throws Error for a contract that makes no sense.
  explicit QuantContract(const Case& complete);

  Dtype in, out;
  Dtype source;  // of the kernel's own input, which a fused kernel widens to `in`
  Scope scope;
  int64_t height, width = 0;  // of a block; 0 for the whole dimension
  bool is_static;
  bool powers_only;   // every scale is a power of two
  Dtype scale_dtype;  // as stored
  Layout layout = Layout::row_major;
  float amax_limit = std::numeric_limits<float>::infinity();
  std::optional<std::string> declared;
  std::string usual;                // the declared recipe, or else the reference's
  const SpecialFunctions* divider;  // null if every approximate division keeps its interval

  // Whether one of the keys of core/recipe_keys.h is set.
  [[nodiscard]] bool states(const char* key) const { return stated_.keys.contains(key); }

  // These have the parameters that keys state.
  [[nodiscard]] std::vector<Quantizer> variants_of(const std::string& recipe) const;
  // The variants of each recipe that could be declared.
  [[nodiscard]] std::vector<Quantizer> all() const;
  [[nodiscard]] std::vector<Quantizer> allowed() const;
  // As outputs are judged: with_exact_divisions() of each. Probes do not depend on this.
  [[nodiscard]] std::vector<Quantizer> as_judged(const std::vector<Quantizer>& variants) const;

  // A scale in x's type, or an F such as 100, is a fault in most kernels. With no recipe, each is
  // allowed only under the floor of a recipe that has it, or if a key states it.
  [[nodiscard]] bool takes_any_floor(const Recipe& recipe) const {
    return (!recipe.scale_in_x_dtype || states("scale_precision")) &&
           (recipe.range == 0 || states("fp8_max"));
  }
  // Whether a kernel that follows this variant passes with no recipe declared.
  [[nodiscard]] bool needs_no_name(const Recipe& recipe) const;
  // Whether a floor is read off the kernel's scales.
  [[nodiscard]] bool fits_floor() const;

  // The same contract with no parameter stated, and no shape.
  [[nodiscard]] QuantContract with_presets_only() const;

  // Whether K must be a multiple of the group, and whether a kernel must take one that is not. With
  // neither `recipe` nor `partial_groups`, neither holds.
  [[nodiscard]] bool needs_whole_groups() const;
  [[nodiscard]] bool promises_partial_groups() const;

  [[nodiscard]] Blocks blocks(const Shape& matrix) const;

  // A case's `out_scale`, unpacked, as f32 or e8m0. It is empty if a static quantizer has none.
  [[nodiscard]] Tensor scales_in(const Case& judged) const;

  // Adds `out` and `out_scale` to a signature whose dimensions are the rows and the columns, and
  // whose first tensor has those rows. The columns then count in groups.
  void declare_outputs(const Case& complete, Signature& signature) const;

 private:
  // Why the recipe cannot be declared; empty if it can.
  [[nodiscard]] std::string objection(const Recipe& recipe) const;
  [[nodiscard]] bool is_taken_for_this_call(const Recipe& recipe) const;
  [[nodiscard]] bool settles_groups() const { return declared || states("partial_groups"); }

  Case stated_;          // holds only the keys that state parameters
  int64_t columns_ = 0;  // of `x`, if the case has it
  bool optional_;  // the case was made with no recipe, and may be ragged whichever is named later
};

}  // namespace fp8check
