// The tensors `k_cache` and `v_cache`, in the layout that the key `cache_layout` names.
#pragma once

#include "attention/cache.h"
#include "core/operation.h"

namespace fp8check {

Key cache_layout_key();

struct Caches {
  Cache k, v;
};

// Throws Error unless both are FP8 caches of one size.
Caches read_caches(const Case& from);

// Adds both tensors, with zeros in them.
Caches add_caches(Case& made, const Cache::Size& size, Dtype k, Dtype v);

// What the indices of k_cache, or of v_cache, are called.
Names cache_axes(const Case& contract, bool of_k);

// Keeps a part of "Hkv" or "D" in both caches. False if they cannot be cut there.
bool crop_caches(Case& part, const std::string& dimension, int64_t first, int64_t length);

// Drops the blocks that the tensor `name` does not refer to, but for block 0, and renumbers its
// entries. Each is `per_block` times a block's number, plus a position.
void drop_unused_blocks(Case& part, const std::string& name, int64_t per_block);

// The layout's multiple of D.
int64_t cache_multiple(const Case& contract);

// Throws Error if D is not such a multiple.
void check_head_size(const Case& contract, int64_t d);

}  // namespace fp8check
