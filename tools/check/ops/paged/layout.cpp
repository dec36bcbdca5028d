#include "ops/paged/layout.h"

#include <fmt/format.h>

#include "contract.h"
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

int64_t cache_multiple(const Case& contract) {
  return layout_of(contract).k == Cache::Layout::classic_k ? Cache::kChunk : 1;
}

void check_head_size(const Case& contract, int64_t d) {
  if (d % cache_multiple(contract) == 0) return;
  throw Error(fmt::format("D={} is not a multiple of {}, as cache_layout={} needs", d,
                          cache_multiple(contract), layout_of(contract).name));
}

}  // namespace fp8check
