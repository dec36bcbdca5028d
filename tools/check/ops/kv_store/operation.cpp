// Quantizing new keys and values into their slots of a cache.
#include <fmt/format.h>

#include "core/contract.h"
#include "judge/comparison.h"
#include "ops/attention/cache_layout.h"
#include "ops/attention/crop.h"
#include "ops/attention/tensors.h"
#include "ops/kv_store/faults.h"
#include "ops/kv_store/inputs.h"
#include "ops/kv_store/probes.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

Verdict judge_store(const Store& store, const std::string& name, const Tensor& out) {
  Comparison comparison(name, out);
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

class PagedStore final : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "paged-store"; }
  [[nodiscard]] std::string summary() const override {
    return "quantizing keys and values into a paged FP8 cache";
  }
  [[nodiscard]] Names dimensions() const override { return {"B", "S", "Hkv", "D", "Page"}; }
  void default_lengths(Shape& partial) const override {
    const Shape defaults{2, 37, 2, 128, 16};
    for (size_t axis = 0; axis < partial.size(); ++axis) {
      if (partial[axis] == 0) partial[axis] = defaults[axis];
    }
  }
  [[nodiscard]] Names inputs() const override {
    return {"k", "v", "k_cache", "v_cache", "k_scale", "v_scale", "slots"};
  }
  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    return {{"x_dtype", {"bf16", "f16", "f32"}, "k"},
            {"cache_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), "k_cache"},
            {"recipe", store_recipe_names()},
            cache_layout_key(),
            scales_key()};
  }

  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override {
    std::map<std::string, TensorSpec> specs;
    for (const auto& [name, store] : read_stores(inputs)) {
      specs[output_of(name)] = {store.cache.dtype(), inputs.tensors.at(name + "_cache").shape()};
    }
    return specs;
  }
  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override { return {"k", "v"}; }
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const override {
    return 2 * inputs.tensors.at("k").size();
  }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return store_probes(plan, dimensions());
  }

  std::string reference(Case& filled) const override {
    for (const auto& [name, store] : read_stores(filled)) {
      const Tensor& old = filled.tensors.at(name + "_cache");
      Tensor& out = filled.tensors.at(output_of(name)) =
          Tensor::copy_of(old.dtype(), old.shape(), old.data());
      store.for_each([&](const StoredElement& x) { out.set_code(x.index, x.codes.expected); });
    }
    return "the recipe " + filled.keys.at("recipe");
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    std::vector<Verdict> parts;
    for (const auto& [name, store] : read_stores(judged)) {
      parts.push_back(judge_store(store, output_of(name), judged.tensors.at(output_of(name))));
    }
    return combine(parts);
  }

  [[nodiscard]] const FaultModel& faults() const override { return kv_store_fault_model(); }
  [[nodiscard]] Names axes(const Case& judged, const std::string& output) const override {
    return cache_axes(judged, output == output_of("k"));
  }

  [[nodiscard]] Shape lengths(const Case& inputs) const override {
    const Shape& tokens = inputs.tensors.at("slots").shape();
    const Cache::Size size = read_caches(inputs).k.size();
    return {tokens.size() == 2 ? tokens[0] : 1, tokens.back(), size.heads, size.d, size.page};
  }
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override {
    const size_t omitted = 2 - inputs.tensors.at("slots").shape().size();
    const std::string dimension = dimensions()[axis];
    const Indices indices = span_of(first, length);
    Case part = inputs;
    if (axis < omitted) return {};
    if (dimension == "B" || dimension == "S") {
      keep(part, "slots", axis - omitted, indices);
      drop_unused_blocks(part, "slots", lengths(inputs).back());
    } else if (!crop_caches(part, dimension, first, length)) {
      return {};
    }
    for (const std::string name : {"k", "v"}) {
      keep(part, name, axis - omitted, indices);
      if (dimension == "B") keep_scales(part, name + "_scale", 0, indices);
      if (dimension == "Hkv") keep_scales(part, name + "_scale", 1, indices);
    }
    return part;
  }

  [[nodiscard]] Shape golden_shape() const override { return {2, 5, 2, 32, 4}; }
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

const Operation& paged_store_operation() {
  static const PagedStore operation;
  return operation;
}

}  // namespace fp8check
