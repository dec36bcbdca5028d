#include "attention/paged_store.h"

#include "fast/quantizer.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// docs/attention.md gives the source of each row.
const std::vector<StoreRecipe>& all_recipes() {
  using NanCode = Recipe::NanCode;
  static const std::vector<StoreRecipe> recipes{
      {"vllm-cuda", {.name = "", .nan_code = NanCode::nan}, false, true},
      {"vllm-triton",
       {.name = "", .approximate = 1, .div_full = true, .nan_code = NanCode::nan},
       false,
       true},
      {"fms", {.name = "", .clamps = false, .nan_code = NanCode::nan}, true, false}};
  return recipes;
}

float scale_of(const Store& store, int64_t row) {
  const int64_t heads = store.cache.size().heads;
  return store.scales[row / heads / store.sequence_length * heads + row % heads];
}

Tensor rounded_quotients(const Store& store) {
  Tensor quotients(store.x.dtype(), store.x.shape());
  const Quantizer quantizer(store.recipe.cast, store.x.dtype(), store.cache.dtype());
  const int64_t size = store.cache.size().d;
  for (int64_t row = 0; row * size < quotients.size(); ++row) {
    const Scaling scaling = quantizer.given(scale_of(store, row));
    for (int64_t i = row * size; i < (row + 1) * size; ++i)
      quotients.set_value(i, scaling.apply(static_cast<float>(store.x.value(i))));
  }
  return quotients;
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
    const float scale = scale_of(*this, row);
    for (int64_t d = 0; d < size; ++d) {
      const auto value = static_cast<float>(x.value(row * size + d));
      const LegalCodes codes =
          recipe.rounds_twice
              ? quantizer.legal_codes(
                    static_cast<float>(round_to(x.dtype(), quantizer.given(scale).apply(value))),
                    quantizer.given(1))
              : quantizer.legal_codes(value, quantizer.given(scale));
      visit({start + cache.place_of(d), value, scale, codes});
    }
  }
}

void Store::write_expected(Tensor& out) const {
  if (x.size() == 0) return;
  const Quantizer quantizer(recipe.cast, x.dtype(), cache.dtype());
  const int64_t heads = cache.size().heads;
  const int64_t size = cache.size().d;
  const Blocks blocks{std::ssize(slots), heads * size, sequence_length, size};
  std::vector<Scaling> scalings;
  for (const float scale : scales)
    scalings.push_back(quantizer.given(recipe.rounds_twice ? 1 : scale));
  const Tensor values = recipe.rounds_twice ? rounded_quotients(*this) : x;
  const Tensor codes = fast::cast(values, quantizer, blocks, scalings);
  for (int64_t token = 0; token < blocks.rows; ++token) {
    for (int64_t head = 0; head < heads && slots[token] >= 0; ++head) {
      cache.put(codes.data() + (token * heads + head) * size,
                out.data() + cache.start_of(slots[token], head));
    }
  }
}

}  // namespace fp8check
