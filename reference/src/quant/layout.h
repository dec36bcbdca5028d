// Between matrices and the layouts in which kernels store them.
#pragma once

#include "fp8check/layout.h"
#include "fp8check/tensor.h"
#include "numerics/names.h"

namespace fp8check {

// The names of the layouts that scales may have, row-major first.
Names scale_layouts();

// Whether the layout holds e8m0 codes and nothing else.
inline bool needs_e8m0(Layout layout) {
  return layout == Layout::packed_ue8m0 || layout == Layout::swizzle_128x4 ||
         layout == Layout::aiter_shuffle;
}

// Throws Error if the layout cannot hold such a matrix.
Shape stored_shape(Layout layout, int64_t rows, int64_t columns);

inline Dtype stored_dtype(Layout layout, Dtype element) {
  return layout == Layout::packed_ue8m0 ? Dtype::int32 : element;
}

// Between contiguous matrices [..., rows, columns] and their stored forms, one matrix at a time.
// `pack` fills padding that the layout leaves uninitialised with 0xFF bytes, which are NaN in every
// format of scales, and other padding with zeros. It throws Error if the layout needs e8m0 and the
// matrix has wider elements. `unpack` reads no padding, so compare matrices after it.
Tensor pack(Layout layout, const Tensor& matrix);
Tensor unpack(Layout layout, const Tensor& stored, int64_t rows, int64_t columns);

}  // namespace fp8check
