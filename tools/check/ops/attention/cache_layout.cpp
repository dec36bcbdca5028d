#include "ops/attention/cache_layout.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/tensors.h"
#include "ops/attention/crop.h"
#include "ops/attention/tensors.h"

namespace fp8check {
namespace {

struct NamedLayout {
  std::string_view name, k_axes;
  Cache::Layout k, v;
};

constexpr std::array<NamedLayout, 3> kLayouts{
    {{"nhd", "[blocks,page,Hkv,D]", Cache::Layout::nhd, Cache::Layout::nhd},
     {"hnd", "[blocks,Hkv,page,D]", Cache::Layout::hnd, Cache::Layout::hnd},
     {"classic", "[blocks,Hkv,D/16,page,16]", Cache::Layout::classic_k, Cache::Layout::classic_v}}};

const NamedLayout& layout_of(const Case& contract) {
  return kLayouts[find_name("cache_layout", contract.keys.at("cache_layout"), names_in(kLayouts))];
}

}  // namespace

Key cache_layout_key() { return {"cache_layout", names_in(kLayouts)}; }

Caches read_caches(const Case& from) {
  const NamedLayout& layout = layout_of(from);
  const std::string under = fmt::format("with cache_layout={}", layout.name);
  const size_t rank = Cache::shape_of(layout.k, {}).size();
  const Cache k(tensor_of_rank(from, "k_cache", rank, fmt::format("{} {}", layout.k_axes, under)),
                layout.k);
  if (k.size().page == 0) throw Error("tensor 'k_cache' has blocks of no slots");
  expect_tensor(from, "k_cache", fp8_dtypes(), Cache::shape_of(layout.k, k.size()), under);
  return {k,
          {expect_tensor(from, "v_cache", fp8_dtypes(), Cache::shape_of(layout.v, k.size()),
                         "for this 'k_cache' " + under),
           layout.v}};
}

Caches add_caches(Case& made, const Cache::Size& size, Dtype k, Dtype v) {
  const NamedLayout& layout = layout_of(made);
  return {{made.tensors["k_cache"] = Tensor(k, Cache::shape_of(layout.k, size)), layout.k},
          {made.tensors["v_cache"] = Tensor(v, Cache::shape_of(layout.v, size)), layout.v}};
}

Names cache_axes(const Case& contract, bool of_k) {
  const Cache::Layout layout = of_k ? layout_of(contract).k : layout_of(contract).v;
  if (layout == Cache::Layout::nhd) return {"block", "position", "head", "column"};
  if (layout == Cache::Layout::hnd) return {"block", "head", "position", "column"};
  if (layout == Cache::Layout::classic_v) return {"block", "head", "column", "position"};
  return {"block", "head", "chunk", "position", "column"};
}

bool crop_caches(Case& part, const std::string& dimension, int64_t first, int64_t length) {
  const Cache::Layout layout = layout_of(part).k;
  const size_t heads = layout == Cache::Layout::nhd ? 2 : 1;
  const int64_t chunk = cache_multiple(part);
  if (dimension == "Hkv") {
    for (const char* name : {"k_cache", "v_cache"}) keep(part, name, heads, span_of(first, length));
    return true;
  }
  if (dimension != "D" || first % chunk != 0 || length % chunk != 0) return false;
  const size_t columns = layout == Cache::Layout::classic_k ? 2 : 3;
  keep(part, "k_cache", columns, span_of(first / chunk, length / chunk));
  keep(part, "v_cache", columns, span_of(first, length));
  return true;
}

void drop_unused_blocks(Case& part, const std::string& name, int64_t per_block) {
  const Tensor old = part.tensors.at(name);
  std::vector<int64_t> entries = read_integers(part, name, old.shape(), "");
  Indices used(std::min<int64_t>(part.tensors.at("k_cache").shape()[0], 1));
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
  for (const char* cache : {"k_cache", "v_cache"}) keep(part, cache, 0, used);
}

int64_t cache_multiple(const Case& contract) {
  return layout_of(contract).k == Cache::Layout::classic_k ? Cache::kChunk : 1;
}

void check_head_size(const Case& contract, int64_t d) {
  if (d % cache_multiple(contract) == 0) return;
  throw Error(fmt::format("D={} is not a multiple of {}, as cache_layout={} needs", d,
                          cache_multiple(contract), layout_of(contract).name));
}

}  // namespace fp8check
