// How a matrix is stored.
#pragma once

#include <string_view>

#include "fp8check/tensor.h"

namespace fp8check {

enum class Layout : uint8_t {
  row_major,
  transposed,
  preshuffle_16x16  // 16x16 tiles in row-major order, each row-major inside; the shape is kept
};

// Throws Error.
Layout parse_layout(std::string_view name);

// Throws Error if the layout cannot hold such a matrix.
Shape stored_shape(Layout layout, int64_t rows, int64_t columns);

// Between a contiguous matrix and its stored form.
Tensor pack(Layout layout, const Tensor& matrix);
Tensor unpack(Layout layout, const Tensor& stored, int64_t rows, int64_t columns);

}  // namespace fp8check
