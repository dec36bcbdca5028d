// The tensors `k_cache` and `v_cache`, in the layout that the key `cache_layout` names.
#pragma once

#include "cache.h"
#include "operation.h"

namespace fp8check {

Key cache_layout_key();

struct Caches {
  Cache k, v;
};

// Throws Error unless both are FP8 caches of one size.
Caches read_caches(const Case& from);

// Adds both tensors, with zeros in them.
Caches add_caches(Case& made, const Cache::Size& size, Dtype k, Dtype v);

// The layout's multiple of D.
int64_t cache_multiple(const Case& contract);

// Throws Error if D is not such a multiple.
void check_head_size(const Case& contract, int64_t d);

}  // namespace fp8check
