// Reading and writing the small tensors of attention and its caches. Each reader throws an Error
// that names the tensor, and the entry if one is at fault.
#pragma once

#include "core/operation.h"
#include "ops/attention/probes/input_builder.h"

namespace fp8check {

// A tensor of this rank. `axes` says what they are, as in "[B,Sq,Hq,D]".
const Tensor& tensor_of_rank(const Case& from, const std::string& name, size_t rank,
                             std::string_view axes);

// An int32 or int64 tensor of this shape.
std::vector<int64_t> read_integers(const Case& from, const std::string& name, const Shape& shape,
                                   std::string_view because);

// One integer from 0 to `most` for each sequence. `limit` names what `most` is.
std::vector<int64_t> read_lengths(const Case& from, const std::string& name, int64_t batch,
                                  int64_t most, std::string_view limit);

// A key that says whether an optional tensor is there. The tensor, if given, sets it.
void infer_presence(Case& partial, const std::string& name);

// Scales as [batch, heads], from [1], [B], [B,1], [1,n] or [B,n], where n is `heads` or `kv_heads`.
std::vector<float> read_scales(const Case& from, const std::string& name, int64_t batch,
                               int64_t heads, int64_t kv_heads);

// The key `scales`, and the granularity that it gives a plan's case number `turn`.
Key scales_key();
Granularity granularity_of(const Case& contract, int64_t turn);

// Scales of [batch, heads] in the shape that their granularity gives.
Tensor scale_tensor(const std::vector<float>& scales, Granularity granularity, int64_t batch,
                    int64_t kv_heads);

}  // namespace fp8check
