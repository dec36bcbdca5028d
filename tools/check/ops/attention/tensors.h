// The lengths and scales that attention and its caches have for each sequence and head.
#pragma once

#include "core/operation.h"
#include "ops/attention/probes/input_builder.h"

namespace fp8check {

// One integer from 0 to `most` for each sequence. Throws an Error that names the entry at fault, in
// which `limit` says what `most` is.
std::vector<int64_t> read_lengths(const Case& from, const std::string& name, int64_t most,
                                  std::string_view limit);

// Lengths that counted from 0 now count within a slice. The case may lack the tensor.
void shift_lengths(Case& part, const std::string& name, const Slice& kept);

// Scales as [batch, heads], from [1], [B], [B,1], [1,n] or [B,n], where n divides `heads`.
std::vector<float> read_scales(const Case& from, const std::string& name, int64_t batch,
                               int64_t heads);

// The key `scales`, and the granularity that it gives a plan's case number `turn`.
Key scales_key();
Granularity granularity_of(const Case& contract, int64_t turn);

// Scales of [batch, heads] in the shape that their granularity gives.
Tensor scale_tensor(const std::vector<float>& scales, Granularity granularity, int64_t batch,
                    int64_t kv_heads);

}  // namespace fp8check
