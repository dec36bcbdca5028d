#include "attention/paged_store.h"

#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// docs/attention.md gives the source of each row.
const std::vector<StoreRecipe>& all_recipes() {
  using NanCode = Recipe::NanCode;
  static const std::vector<StoreRecipe> recipes{
      {"vllm-cuda", {.name = "", .nan_code = NanCode::nan}, false, true},
      {"vllm-triton", {.name = "", .approximate = 1, .nan_code = NanCode::nan}, false, true},
      {"fms", {.name = "", .clamps = false, .nan_code = NanCode::nan}, true, false}};
  return recipes;
}

}  // namespace

Names store_recipe_names() { return names_in(all_recipes()); }

const StoreRecipe& find_store_recipe(std::string_view name) {
  return all_recipes()[find_name("recipe", name, store_recipe_names())];
}

void Store::for_each(const std::function<void(const StoredElement&)>& visit) const {
  const Quantizer quantizer(recipe.cast, x.dtype(), cache.dtype());
  const int64_t heads = cache.size().heads;
  const int64_t size = cache.size().d;
  for (int64_t row = 0; row < std::ssize(slots) * heads; ++row) {
    const int64_t token = row / heads;
    if (slots[token] < 0) continue;
    const int64_t start = cache.start_of(slots[token], row % heads);
    const float scale = scales[token / sequence_length * heads + row % heads];
    for (int64_t d = 0; d < size; ++d) {
      const auto value = static_cast<float>(x.value(row * size + d));
      const LegalCodes codes =
          recipe.rounds_twice
              ? quantizer.legal_codes(static_cast<float>(round_to(x.dtype(), value / scale)),
                                      quantizer.given(1))
              : quantizer.legal_codes(value, quantizer.given(scale));
      visit({start + cache.place_of(d), value, scale, codes});
    }
  }
}

}  // namespace fp8check
