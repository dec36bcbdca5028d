// Tensors as torch programs hold them, in the shapes that a signature declares. No element changes.
#pragma once

#include "core/operation.h"

namespace fp8check {

// Activations such as [batch, tokens, K] become [M,K], and so do the tensors that go with them. The
// keys may be incomplete.
void flatten_tokens(const Operation& operation, Case& partial);

// Adds and drops axes of length 1, as for scales of [N] or a bias of [1,N]. Under a column-major
// layout, it also stores scales that are given as [rows, groups]. Any other shape stays as it is.
void take_declared_shapes(const Signature& declared, Case& complete);

// Whether an input holds so many rows of scales, as its layout stores them or in a form that
// take_declared_shapes() takes as column-major. The keys may be incomplete.
bool holds_scales(const Case& partial, const std::string& name, int64_t rows, int64_t groups);

// The layout of a tensor, in a contract that may be incomplete.
Layout given_layout(const Case& partial, const std::string& name);

// Undoes the first two for a case that was made from `given`, and gives its outputs the same
// leading axes.
void restore_given_shapes(const Case& given, Case& filled);

}  // namespace fp8check
