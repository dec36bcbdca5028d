// The caches and the scales, which attention shares with `paged-store`.
#pragma once

#include "attention/cache.h"
#include "core/plan.h"

namespace fp8check {

Key cache_layout_key();

// Adds the dimension Page, and `k_cache` and `v_cache` after `index` other tensors, to a signature
// that has Hkv and D. Their first axis is kBlocksAxis.
constexpr const char* kBlocksAxis = "blocks";
void declare_caches(const Case& contract, Dtype k, Dtype v, size_t index, Signature& signature);

// Sets `covering.at` to these probes, which are optional at a head size or a page that many kernels
// refuse. Sets the ordinary lengths of those two dimensions, too.
void cover_heads_and_pages(const Plan& plan, const std::function<Probes(const Shape&)>& at,
                           Covering& covering);

// If the case ran in a large pool, says so, and suspects that pool unless a fault is confirmed.
void suspect_pool(const Case& failed, Verdict& verdict);

// `operand` is "k" or "v". The second adds its cache, with zeros in it.
Cache read_cache(const Case& from, const std::string& operand);
Cache add_cache(Case& made, const std::string& operand, Dtype dtype, const Cache::Size& size);

// Drops the blocks that the tensor `name` does not refer to, but for block 0, and renumbers its
// entries. Each is `per_block` times a block's number, plus a position.
void drop_unused_blocks(Case& part, const std::string& name, int64_t per_block);

// What one scale covers. For K and V, `head` is the same as `kv_head`.
enum class Granularity : uint8_t { tensor, sequence, kv_head, head };

// The key `scales`, and the granularity that it gives a case, by its number among those of a shape.
Key scales_key();
Granularity granularity_of(const Case& contract, int64_t case_number);

// Scales as [batch, heads], from [1], [B], [B,1], [1,n] or [B,n], where n divides `heads`.
std::vector<float> read_scales(const Case& from, const std::string& name, int64_t batch,
                               int64_t heads);

// Scales of [batch, heads] in the shape that their granularity gives.
Tensor scale_tensor(const std::vector<float>& scales, Granularity granularity, int64_t batch,
                    int64_t kv_heads);

}  // namespace fp8check
