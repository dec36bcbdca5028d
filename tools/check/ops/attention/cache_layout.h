// The tensors `k_cache` and `v_cache`, in the layout that the key `cache_layout` names.
#pragma once

#include "attention/cache.h"
#include "core/operation.h"

namespace fp8check {

Key cache_layout_key();

// Adds the dimension Page and both tensors, after `index` others, to a signature that has Hkv and
// D.
void declare_caches(const Case& contract, Dtype k, Dtype v, size_t index, Signature& signature);

struct Caches {
  Cache k, v;
};

Caches read_caches(const Case& from);

// Adds both tensors, with zeros in them.
Caches add_caches(Case& made, const Cache::Size& size, Dtype k, Dtype v);

// Drops the blocks that the tensor `name` does not refer to, but for block 0, and renumbers its
// entries. Each is `per_block` times a block's number, plus a position.
void drop_unused_blocks(Case& part, const std::string& name, int64_t per_block);

}  // namespace fp8check
