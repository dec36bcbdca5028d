#include "ops/attention/tensors.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/pool.h"
#include "core/tensors.h"
#include "judge/comparison.h"

namespace fp8check {
namespace {

struct NamedLayout {
  std::string_view name;
  Cache::Layout k, v;

  [[nodiscard]] Cache::Layout of(const std::string& operand) const {
    return operand == "k" ? k : v;
  }
};

constexpr std::array<NamedLayout, 3> kLayouts{
    {{"nhd", Cache::Layout::nhd, Cache::Layout::nhd},
     {"hnd", Cache::Layout::hnd, Cache::Layout::hnd},
     {"classic", Cache::Layout::classic_k, Cache::Layout::classic_v}}};

const NamedLayout& layout_of(const Case& contract) {
  return kLayouts[enum_key<size_t>(contract, "cache_layout", names_in(kLayouts))];
}

TensorDeclaration declare_cache(const char* name, Dtype dtype, Cache::Layout layout,
                                const std::string& key) {
  // The axes of each Cache::Layout, and what a report calls their indices.
  static const std::array<std::pair<std::vector<Axis>, Names>, 4> forms{
      {{{kBlocksAxis, "Page", "Hkv", "D"}, {"block", "position", "head", "column"}},
       {{kBlocksAxis, "Hkv", "Page", "D"}, {"block", "head", "position", "column"}},
       {{kBlocksAxis, "Hkv", Axis("D") / Cache::kChunk, "Page", Cache::kChunk},
        {"block", "head", "chunk", "position", "column"}},
       {{kBlocksAxis, "Hkv", "D", "Page"}, {"block", "head", "column", "position"}}}};
  const auto& [axes, labels] = forms[static_cast<size_t>(layout)];
  return {
      .name = name, .dtypes = {dtype}, .axes = axes, .because = " under " + key, .labels = labels};
}

// Empty if the head size and the page are common ones.
std::string why_optional(const Signature& signature, const Shape& shape) {
  static const std::map<std::string, std::set<int64_t>> common{{"D", {64, 80, 96, 128, 192, 256}},
                                                               {"Page", {16, 32, 64, 128, 256}}};
  for (const Dimension& dimension : signature.dimensions) {
    const int64_t length = signature.length_in(shape, dimension.name);
    if (!common.contains(dimension.name) || common.at(dimension.name).contains(length)) continue;
    return fmt::format(
        "few kernels take {0}={1}; if this one does not, it may raise an error, or state its "
        "lengths, as in supports={{\"{0}\": {2}}} or --supports {0}={2}",
        dimension.name, length, *common.at(dimension.name).begin());
  }
  return "";
}

}  // namespace

Key cache_layout_key() { return {"cache_layout", names_in(kLayouts)}; }

void declare_caches(const Case& contract, Dtype k, Dtype v, size_t index, Signature& signature) {
  const NamedLayout& layout = layout_of(contract);
  const std::string key = "cache_layout=" + std::string(layout.name);
  signature.dimensions.push_back(
      {.name = "Page", .small = 70, .production = 256, .usual = 16, .may_be_empty = false});
  if (layout.k == Cache::Layout::classic_k)
    signature.dimension("D").demand_multiple(Cache::kChunk, key);
  signature.tensors.insert(
      signature.tensors.begin() + static_cast<ptrdiff_t>(index),
      {declare_cache("k_cache", k, layout.k, key), declare_cache("v_cache", v, layout.v, key)});
}

void cover_heads_and_pages(const Plan& plan, const std::function<Probes(const Shape&)>& at,
                           Covering& covering) {
  covering.ordinary["D"] = {64, 64, 256};
  covering.ordinary["Page"] = {16, 16, 32};
  covering.at = [at, signature = plan.signature](const Shape& shape) {
    Probes probes = at(shape);
    const std::string why = why_optional(signature, shape);
    for (Probe& probe : probes) probe.optional = why;
    return probes;
  };
}

void suspect_pool(const Case& failed, Verdict& verdict) {
  const std::optional<Pool> pool = pool_of(failed);
  if (!pool) return;
  verdict.notes.push_back(pool->describe(failed.probe));
  if (!verdict.confirmed.empty()) return;
  // Faults of arithmetic that come near these outputs would have shown on small caches.
  verdict.diagnosis = {
      name_of(pool->hole_bytes < 1 << 30 ? FaultKind::page_lookup : FaultKind::index_wrap_32)};
}

Cache read_cache(const Case& from, const std::string& operand) {
  return {from.tensors.at(operand + "_cache"), layout_of(from).of(operand)};
}

Cache add_cache(Case& made, const std::string& operand, Dtype dtype, const Cache::Size& size) {
  made.tensors[operand + "_cache"] =
      Tensor(dtype, Cache::shape_of(layout_of(made).of(operand), size));
  return read_cache(made, operand);
}

void drop_unused_blocks(Case& part, const std::string& name, int64_t per_block) {
  const Tensor old = part.tensors.at(name);
  std::vector<int64_t> entries = integers_in(old);
  std::vector<int64_t> used(std::min<int64_t>(part.tensors.at("k_cache").shape()[0], 1));
  for (const int64_t entry : entries) {
    if (entry >= 0) used.push_back(entry / per_block);
  }
  std::ranges::sort(used);
  used.erase(std::unique(used.begin(), used.end()), used.end());
  for (int64_t& entry : entries) {
    if (entry < 0) continue;
    entry = (std::ranges::lower_bound(used, entry / per_block) - used.begin()) * per_block +
            entry % per_block;
  }
  part.tensors[name] = tensor_from(old.dtype(), old.shape(), entries);
  for (const char* cache : {"k_cache", "v_cache"}) {
    part.tensors.at(cache) = gather(part.tensors.at(cache), 0, used);
  }
}

Key scales_key() { return {"scales", {"any", "tensor", "sequence", "kv-head", "head"}}; }

Granularity granularity_of(const Case& contract, int64_t case_number) {
  const auto choice = enum_key<size_t>(contract, "scales", scales_key().choices);
  if (choice > 0) return static_cast<Granularity>(choice - 1);
  return case_number % 4 == 3 ? Granularity::tensor : Granularity::head;
}

std::vector<float> read_scales(const Case& from, const std::string& name, int64_t batch,
                               int64_t heads) {
  const Tensor& tensor = from.tensors.at(name);
  Shape shape = tensor.shape();
  shape.resize(2, 1);
  std::vector<float> scales(batch * heads);
  for (int64_t i = 0; i < batch * heads; ++i) {
    const int64_t index = i / heads % shape[0] * shape[1] + i % heads * shape[1] / heads;
    scales[i] = static_cast<float>(tensor.value(index));
  }
  return scales;
}

Tensor scale_tensor(const std::vector<float>& scales, Granularity granularity, int64_t batch,
                    int64_t kv_heads) {
  const std::array<Shape, 4> shapes{
      {{1}, {batch}, {batch, kv_heads}, {batch, std::ssize(scales) / batch}}};
  Tensor tensor(Dtype::f32, shapes[static_cast<size_t>(granularity)]);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.set_value(i, scales[i * (std::ssize(scales) / tensor.size())]);
  }
  return tensor;
}

}  // namespace fp8check
