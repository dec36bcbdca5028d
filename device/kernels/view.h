// Tensors, as kernels take them.
#pragma once

#include "arch/convert.h"

namespace fp8check::device {

struct Matrix {
  uint8_t* data;  // null for an optional tensor that was not given
  Format format;
  int64_t rows, columns;
  int64_t row_stride, column_stride;  // in bytes

  [[nodiscard]] Matrix transposed() const {
    return {data, format, columns, rows, column_stride, row_stride};
  }
  [[nodiscard]] FP8CHECK_DEVICE uint8_t* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  [[nodiscard]] FP8CHECK_DEVICE float load(int64_t row, int64_t column) const {
    return load_float(format, at(row, column));
  }
  FP8CHECK_DEVICE void store(int64_t row, int64_t column, float x) const {
    store_float(format, at(row, column), x);
  }
};

// Any tensor: a matrix of its last two dimensions for each index of the others. A vector is a row.
struct Batch {
  static constexpr int kMostLeading = 6;

  Matrix first;
  int64_t count;  // of matrices
  int leading;    // dimensions
  int64_t shape[kMostLeading], strides[kMostLeading];

  FP8CHECK_ANYWHERE Matrix operator[](int64_t index) const {
    Matrix matrix = first;
    for (int i = leading - 1; i >= 0; --i) {
      matrix.data += index % shape[i] * strides[i];
      index /= shape[i];
    }
    return matrix;
  }
};

}  // namespace fp8check::device
