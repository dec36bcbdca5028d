#include "core/tensors.h"

namespace fp8check {

Tensor part_of(const Tensor& whole, int64_t axis, int64_t first, int64_t length) {
  Shape shape = whole.shape();
  if (axis < 0) axis += std::ssize(shape);
  shape[axis] = length;
  const Tensor view =
      whole.view(whole.dtype(), shape, first * whole.strides()[axis], whole.strides()).contiguous();
  return Tensor::copy_of(view.dtype(), shape, view.data());
}

Tensor matrix_in(const Tensor& batch, int64_t index) {
  const Shape matrix(batch.shape().end() - 2, batch.shape().end());
  return batch.view(batch.dtype(), matrix, index * matrix[0] * matrix[1] * size_of(batch.dtype()));
}

std::vector<double> values_in(const Tensor& matrix, int64_t row) {
  const int64_t length = matrix.shape().back();
  std::vector<double> values(length);
  for (int64_t k = 0; k < length; ++k) values[k] = matrix.value(row * length + k);
  return values;
}

Tensor integer_tensor(Dtype dtype, const Shape& shape, const std::vector<int64_t>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, static_cast<double>(values[i]));
  return tensor;
}

}  // namespace fp8check
