#include "ops/kv_store/operation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/recipe_keys.h"
#include "core/tensors.h"
#include "fast/memory.h"
#include "judge/comparison.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// Throws Error unless each slot is within the cache, and no two are the same.
void check_slots(const Case& from) {
  const Cache::Size size = read_cache(from, "k").size();
  const Shape& shape = from.tensors.at("slots").shape();
  const std::vector<int64_t> slots = integers_in(from.tensors.at("slots"));
  const StoreRecipe& recipe = store_recipe(from);
  const auto entry = [&](int64_t i) { return "slots" + to_string(index_in(shape, i)); };
  std::vector<bool> taken(size.blocks * size.page);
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
    if (taken[slots[i]]) {
      const int64_t other = std::ranges::find(slots, slots[i]) - slots.begin();
      throw Error(fmt::format("{} is {}, and so is {}", entry(i), slots[i], entry(other)));
    }
    taken[slots[i]] = true;
  }
}

// `before` is the cache that the kernel got.
Verdict judge_store(const Store& store, const Tensor& before, const std::string& name,
                    const Tensor& out) {
  Comparison comparison(name, out);
  Tensor usual = Tensor::copy_of(before.dtype(), before.shape(), before.data());
  store.write_expected(usual);
  if (fast::equal(usual.data(), out.data(), out.size())) {
    int64_t i = 0;  // one element that is not zero makes the case count
    for (; i < out.size() && !comparison.informative(); ++i)
      comparison.add(i, {static_cast<uint32_t>(usual.code(i))});
    comparison.add_matches(out.size() - i);
    return comparison.verdict(Method::exact);
  }
  std::vector<bool> written(out.size());
  const auto add = [&](int64_t index, uint32_t expected, bool legal) {
    const auto got = static_cast<uint32_t>(out.code(index));
    comparison.add(index, {legal ? got : expected});
    // The other zero, or another NaN, counts as wrong too.
    if (!legal && AllowedCodes{expected}.contains(out.dtype(), got))
      comparison.reject(index, {expected});
  };
  store.for_each([&](const StoredElement& element) {
    written[element.index] = true;
    add(element.index, element.codes.expected,
        element.codes.contains(out.dtype(), out.code(element.index)));
  });
  const int64_t wrong_codes = comparison.wrong();
  for (int64_t i = 0; i < out.size(); ++i) {
    if (!written[i]) add(i, store.cache.code(i), store.cache.code(i) == out.code(i));
  }
  Verdict verdict = comparison.verdict(Method::exact);
  if (comparison.wrong() > wrong_codes) {
    add_failure(verdict, fmt::format("{} bytes of '{}' changed outside the given slots",
                                     comparison.wrong() - wrong_codes, name));
  }
  return verdict;
}

// Keys and values must both be cast in this way.
Verdict judge_stores(const Case& judged, const Recipe& cast) {
  std::vector<Verdict> parts;
  for (auto& [name, store] : read_stores(judged)) {
    store.recipe.cast = cast;
    parts.push_back(judge_store(store, judged.tensors.at(name + "_cache"), output_of(name),
                                judged.tensors.at(output_of(name))));
  }
  return combine(parts);
}

class PagedStore final : public Operation {
 public:
  PagedStore()
      : Operation({"paged-store",
                   "quantizing keys and values into a paged FP8 cache",
                   {2, 5, 2, 32, 4},
                   kv_store_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    return with_recipe_keys(RecipeUse::static_scale,
                            {{"x_dtype", {"bf16", "f16", "f32"}, "k"},
                             {"cache_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), "k_cache"},
                             {"recipe", store_recipe_names()},
                             cache_layout_key(),
                             scales_key()});
  }

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    store_recipe(contract);  // it throws for keys that make no sense
    // The tokens may also be one flat list, which then counts as one sequence.
    const bool flat = given_shape(contract, "k").value_or(Shape{}).size() == 3;
    const std::vector<Axis> tokens = flat ? std::vector<Axis>{"S"} : std::vector<Axis>{"B", "S"};
    std::vector<Axis> values = tokens;
    values.insert(values.end(), {"Hkv", "D"});
    const std::vector<Axis> scales{flat ? Axis(1) : Axis("B"), "Hkv"};
    const Dtype x = dtype_key(contract, "x_dtype");
    const Dtype codes = dtype_key(contract, "cache_dtype");
    Signature declared{.dimensions = {{"B", 2, 256, "", 2},
                                      {"S", 40, 16384, "", 37},
                                      {"Hkv", 2, 128, "", 2},
                                      {"D", 160, 256, "", 128}},
                       .tensors = {{"k", {x}, values, kStrided},
                                   {"v", {x}, values, kStrided},
                                   broadcast(contract, "k_scale", float_dtypes(), scales),
                                   broadcast(contract, "v_scale", float_dtypes(), scales),
                                   {"slots", index_dtypes(), tokens}},
                       .work_dimensions = {"B", "S", "Hkv", "D"},
                       .work_factor = 2};
    declare_caches(contract, codes, codes, 2, declared);
    declared.pool = {kBlocksAxis, "slots", "Page"};
    for (const std::string name : {"k", "v"}) {
      TensorDeclaration after = declared.tensor(name + "_cache");
      after.name = output_of(name);
      declared.tensors.push_back(after);
    }
    return declared;
  }

  void check_values(const Case& inputs, CaseSize& /*size*/) const override { check_slots(inputs); }

  [[nodiscard]] std::optional<Case> crop(const Case& inputs, const Slice& slice) const override {
    if (slice.dimension == "Page") return std::nullopt;
    std::optional<Case> part = Operation::crop(inputs, slice);
    if (part && (slice.dimension == "B" || slice.dimension == "S")) {
      drop_unused_blocks(*part, "slots", read_cache(inputs, "k").size().page);
    }
    return part;
  }
  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return store_probes(plan); }

  std::string reference(Case& filled) const override {
    for (const auto& [name, store] : read_stores(filled)) {
      Tensor& out = copy_cache_to_output(filled, name);
      store.for_each([&](const StoredElement& x) { out.set_code(x.index, x.codes.expected); });
    }
    return "the recipe " + filled.keys.at("recipe");
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    std::vector<Verdict> failures;
    for (const Recipe& way :
         with_exact_divisions(store_recipe(judged).cast, modelled_divider(judged))) {
      Verdict verdict = judge_stores(judged, way);
      if (verdict.wrong == 0 && way.divider != nullptr)
        verdict.notes.emplace_back(kDividesByDivFull);
      if (verdict.wrong == 0) return verdict;
      failures.push_back(std::move(verdict));
    }
    return std::ranges::min(failures, {}, &Verdict::wrong);
  }

  // Of code * scale from x, over the keys and values that are stored.
  [[nodiscard]] double relative_error(const Case& filled) const override {
    double errors = 0;
    double squares = 0;
    for (const auto& [name, store] : read_stores(filled)) {
      const Tensor& out = filled.tensors.at(output_of(name));
      store.for_each([&](const StoredElement& element) {
        if (!std::isfinite(element.x)) return;
        errors += std::pow(out.value(element.index) * element.scale - element.x, 2);
        squares += std::pow(element.x, 2);
      });
    }
    return errors == 0 ? 0 : std::sqrt(errors / squares);
  }

  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    bool agrees = true;
    for (const auto& entry : read_stores(computed)) {
      const Store& store = entry.second;
      const Tensor& out = computed.tensors.at(output_of(entry.first));
      store.for_each([&](const StoredElement& element) {
        const Dtype through = store.recipe.rounds_twice ? store.x.dtype() : Dtype::f32;
        const uint32_t code = oracle::quotient(element.x, element.scale, through, out.dtype());
        agrees = agrees && ulp_distance(out.dtype(), code, out.code(element.index)) == 0;
      });
    }
    return agrees;
  }
};

}  // namespace

StoreRecipe store_recipe(const Case& contract) {
  StoreRecipe recipe = find_store_recipe(contract.keys.at("recipe"));
  recipe.cast =
      with_stated_keys(contract, {recipe.cast}, dtype_key(contract, "cache_dtype")).front();
  if (recipe.rounds_twice && recipe.cast.approximate > 0) {
    throw Error(fmt::format("recipe={} takes no division_ulps", recipe.name));
  }
  return recipe;
}

std::map<std::string, Store> read_stores(const Case& from) {
  const Tensor& slots = from.tensors.at("slots");
  const int64_t batch = slots.shape().size() == 2 ? slots.shape()[0] : 1;
  std::map<std::string, Store> stores;
  for (const std::string name : {"k", "v"}) {
    const Cache cache = read_cache(from, name);
    stores.emplace(
        name,
        Store{from.tensors.at(name), cache, integers_in(slots), slots.shape().back(),
              read_scales(from, name + "_scale", batch, cache.size().heads), store_recipe(from)});
  }
  return stores;
}

Tensor& copy_cache_to_output(Case& filled, const std::string& operand) {
  const Tensor& old = filled.tensors.at(operand + "_cache");
  return filled.tensors.at(output_of(operand)) =
             Tensor::copy_of(old.dtype(), old.shape(), old.data());
}

const Operation& paged_store_operation() {
  static const PagedStore operation;
  return operation;
}

}  // namespace fp8check
