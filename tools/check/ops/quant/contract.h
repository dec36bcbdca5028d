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
  Scope scope;
  int64_t height, width = 0;  // of a block; 0 for the whole dimension
  bool is_static;
  bool powers_only;   // every scale is a power of two
  Dtype scale_dtype;  // as stored
  Layout layout = Layout::row_major;
  float amax_limit = std::numeric_limits<float>::infinity();
  std::optional<std::string> declared;
  std::string usual;  // the declared recipe, or else the reference's

  [[nodiscard]] std::vector<Quantizer> variants_of(const std::string& recipe) const;
  // The variants of each recipe that could be declared.
  [[nodiscard]] std::vector<Quantizer> all() const;
  [[nodiscard]] std::vector<Quantizer> allowed() const {
    return declared ? variants_of(*declared) : all();
  }

  // Whether K must be a multiple of the group, and whether a kernel must take one that is not. With
  // no recipe, neither holds.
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

  bool optional_;  // the case was made with no recipe, and may be ragged whichever is named later
};

}  // namespace fp8check
