#include "ops/kv_store/inputs.h"

#include <fmt/format.h>

#include <unordered_map>

#include "core/contract.h"
#include "judge/comparison.h"
#include "ops/attention/cache_layout.h"
#include "ops/attention/tensors.h"

namespace fp8check {
namespace {

// Throws Error unless each is within the cache, and no two are the same.
std::vector<int64_t> read_slots(const Case& from, const Shape& shape, const Cache::Size& size) {
  std::vector<int64_t> slots = read_integers(from, "slots", shape, "for this 'k'");
  const StoreRecipe& recipe = find_store_recipe(from.keys.at("recipe"));
  const auto entry = [&](int64_t i) { return "slots" + to_string(index_in(shape, i)); };
  std::unordered_map<int64_t, int64_t> taken;
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    if (slots[i] < 0 && recipe.skips_negative_slots) continue;
    if (slots[i] < 0) {
      throw Error(fmt::format("{} is {}, and recipe={} has no slot that means 'skip'", entry(i),
                              slots[i], recipe.name));
    }
    if (slots[i] >= size.blocks * size.page) {
      throw Error(fmt::format("{} is {}, but the cache has {} slots", entry(i), slots[i],
                              size.blocks * size.page));
    }
    if (const auto [other, is_new] = taken.try_emplace(slots[i], i); !is_new) {
      throw Error(fmt::format("{} is {}, and so is {}", entry(i), slots[i], entry(other->second)));
    }
  }
  return slots;
}

}  // namespace

std::map<std::string, Store> read_stores(const Case& from) {
  const Caches caches = read_caches(from);
  const Cache::Size& size = caches.k.size();
  Shape tokens = tensor_of(from, "k").shape();
  if (tokens.size() != 3) tokens = tensor_of_rank(from, "k", 4, "[B,S,Hkv,D] or [T,Hkv,D]").shape();
  tokens.resize(tokens.size() - 2);
  Shape shape = tokens;
  shape.insert(shape.end(), {size.heads, size.d});
  const int64_t batch = tokens.size() == 2 ? tokens[0] : 1;
  const std::vector<int64_t> slots = read_slots(from, tokens, size);
  std::map<std::string, Store> stores;
  for (const std::string name : {"k", "v"}) {
    const Cache& cache = name == "k" ? caches.k : caches.v;
    expect_tensor(from, name + "_cache", {caches.k.dtype()},
                  tensor_of(from, name + "_cache").shape(), "");
    stores.emplace(name, Store{expect_tensor(from, name, {dtype_key(from, "x_dtype")}, shape,
                                             "for this cache"),
                               cache, slots, tokens.back(),
                               read_scales(from, name + "_scale", batch, size.heads, size.heads),
                               find_store_recipe(from.keys.at("recipe"))});
  }
  return stores;
}

}  // namespace fp8check
