#include "ops/attention/cache_layout.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/tensors.h"

namespace fp8check {
namespace {

struct NamedLayout {
  std::string_view name;
  Cache::Layout k, v;
};

constexpr std::array<NamedLayout, 3> kLayouts{
    {{"nhd", Cache::Layout::nhd, Cache::Layout::nhd},
     {"hnd", Cache::Layout::hnd, Cache::Layout::hnd},
     {"classic", Cache::Layout::classic_k, Cache::Layout::classic_v}}};

const NamedLayout& layout_of(const Case& contract) {
  return kLayouts[find_name("cache_layout", contract.keys.at("cache_layout"), names_in(kLayouts))];
}

TensorDeclaration declare_cache(const char* name, Dtype dtype, Cache::Layout layout,
                                const std::string& key) {
  TensorDeclaration cache{.name = name, .dtypes = {dtype}, .axes = {}, .because = " with " + key};
  const auto with = [&](std::vector<Axis> axes, Names labels) {
    cache.axes = std::move(axes);
    cache.labels = std::move(labels);
    return cache;
  };
  using enum Cache::Layout;
  if (layout == nhd)
    return with({"blocks", "Page", "Hkv", "D"}, {"block", "position", "head", "column"});
  if (layout == hnd)
    return with({"blocks", "Hkv", "Page", "D"}, {"block", "head", "position", "column"});
  if (layout == classic_v)
    return with({"blocks", "Hkv", "D", "Page"}, {"block", "head", "column", "position"});
  return with({"blocks", "Hkv", Axis("D") / Cache::kChunk, "Page", Cache::kChunk},
              {"block", "head", "chunk", "position", "column"});
}

}  // namespace

Key cache_layout_key() { return {"cache_layout", names_in(kLayouts)}; }

void declare_caches(const Case& contract, Dtype k, Dtype v, size_t index, Signature& signature) {
  const NamedLayout& layout = layout_of(contract);
  const std::string key = fmt::format("cache_layout={}", layout.name);
  signature.dimensions.push_back(
      {.name = "Page", .small = 70, .production = 256, .usual = 16, .may_be_empty = false});
  if (layout.k == Cache::Layout::classic_k)
    signature.dimension("D").demand_multiple(Cache::kChunk, key);
  signature.tensors.insert(
      signature.tensors.begin() + static_cast<ptrdiff_t>(index),
      {declare_cache("k_cache", k, layout.k, key), declare_cache("v_cache", v, layout.v, key)});
}

Caches read_caches(const Case& from) {
  const NamedLayout& layout = layout_of(from);
  return {{from.tensors.at("k_cache"), layout.k}, {from.tensors.at("v_cache"), layout.v}};
}

Caches add_caches(Case& made, const Cache::Size& size, Dtype k, Dtype v) {
  const NamedLayout& layout = layout_of(made);
  return {{made.tensors["k_cache"] = Tensor(k, Cache::shape_of(layout.k, size)), layout.k},
          {made.tensors["v_cache"] = Tensor(v, Cache::shape_of(layout.v, size)), layout.v}};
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
  part.tensors[name] = integer_tensor(old.dtype(), old.shape(), entries);
  for (const char* cache : {"k_cache", "v_cache"}) {
    part.tensors.at(cache) = gather(part.tensors.at(cache), 0, used);
  }
}

}  // namespace fp8check
