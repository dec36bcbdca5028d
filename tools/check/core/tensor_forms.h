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

// Undoes both for a case that was made from `given`, and gives its outputs the same leading axes.
void restore_given_shapes(const Case& given, Case& filled);

}  // namespace fp8check
