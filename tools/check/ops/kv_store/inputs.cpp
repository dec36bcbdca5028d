#include "ops/kv_store/inputs.h"

#include <fmt/format.h>

#include <unordered_map>

#include "core/contract.h"
#include "core/tensors.h"
#include "judge/comparison.h"
#include "ops/attention/cache_layout.h"
#include "ops/attention/tensors.h"

namespace fp8check {

void check_slots(const Case& from) {
  const Cache::Size size = read_caches(from).k.size();
  const Shape& shape = from.tensors.at("slots").shape();
  const std::vector<int64_t> slots = integers_in(from.tensors.at("slots"));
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
}

std::map<std::string, Store> read_stores(const Case& from) {
  const Caches caches = read_caches(from);
  const Tensor& slots = from.tensors.at("slots");
  const int64_t batch = slots.shape().size() == 2 ? slots.shape()[0] : 1;
  std::map<std::string, Store> stores;
  for (const std::string name : {"k", "v"}) {
    stores.emplace(name, Store{from.tensors.at(name), name == "k" ? caches.k : caches.v,
                               integers_in(slots), slots.shape().back(),
                               read_scales(from, name + "_scale", batch, caches.k.size().heads),
                               find_store_recipe(from.keys.at("recipe"))});
  }
  return stores;
}

}  // namespace fp8check
