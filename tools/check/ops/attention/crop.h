// Cutting the tensors of attention and its caches, to shrink a failure.
#pragma once

#include "core/operation.h"

namespace fp8check {

using Indices = std::vector<int64_t>;

// `length` indices from `first` on.
Indices span_of(int64_t first, int64_t length);

// Keeps these indices of an axis of a tensor, if the case has it.
void keep(Case& part, const std::string& name, size_t axis, const Indices& indices);

// The same for the sequences (axis 0) or heads (axis 1) of scales, unless one serves them all.
void keep_scales(Case& part, const std::string& name, size_t axis, const Indices& indices);

// Lengths that counted from 0 now count from `first`, up to `length`.
void shift_lengths(Case& part, const std::string& name, int64_t first, int64_t length);

}  // namespace fp8check
