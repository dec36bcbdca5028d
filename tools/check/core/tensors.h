// Making tensors, and taking parts of them.
#pragma once

#include <vector>

#include "fp8check/tensor.h"

namespace fp8check {

// A view of one matrix of a contiguous tensor [..., rows, columns].
Tensor matrix_in(const Tensor& batch, int64_t index);

// A contiguous copy of `length` indices of an axis, from `first` on. A negative axis counts from
// the end.
Tensor part_of(const Tensor& whole, int64_t axis, int64_t first, int64_t length);

// The values of one row of a matrix.
std::vector<double> values_in(const Tensor& matrix, int64_t row);

// A tensor that holds these values, each rounded to its dtype.
template <class T>
Tensor tensor_from(Dtype dtype, const Shape& shape, const std::vector<T>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, static_cast<double>(values[i]));
  return tensor;
}

// A copy of a contiguous tensor with only these indices of an axis.
Tensor gather(const Tensor& whole, size_t axis, const std::vector<int64_t>& indices);

// `length` indices from `first` on.
std::vector<int64_t> consecutive(int64_t first, int64_t length);

// The elements of an int32 or int64 tensor.
std::vector<int64_t> integers_in(const Tensor& tensor);

int64_t elements_in(const Shape& shape);

// The shape without its axes of length 1.
Shape without_ones(Shape shape);

}  // namespace fp8check
