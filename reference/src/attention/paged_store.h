// Storing keys or values in a cache: code = cast(x / scale). Every other byte stays as it was.
#pragma once

#include <functional>

#include "attention/cache.h"
#include "quant/quantize.h"

namespace fp8check {

struct StoreRecipe {
  std::string_view name;
  Recipe cast;
  bool rounds_twice;  // the quotient is first rounded to x's format
  bool skips_negative_slots;
};

Names store_recipe_names();

// Throws Error.
const StoreRecipe& find_store_recipe(std::string_view name);

struct StoredElement {
  int64_t index;  // in the cache
  float x, scale;
  LegalCodes codes;
};

struct Store {
  Tensor x;  // [tokens, heads, D], in any grouping of the tokens
  Cache cache;
  std::vector<int64_t> slots;  // of each token
  int64_t sequence_length;
  std::vector<float> scales;  // [sequences, heads]
  StoreRecipe recipe;

  void for_each(const std::function<void(const StoredElement&)>& visit) const;

  // Writes each element's expected code into a cache like `cache`, as fast as a quantizer does.
  void write_expected(Tensor& out) const;
};

}  // namespace fp8check
