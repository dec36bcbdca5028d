#include "core/tensors.h"

#include <algorithm>
#include <numeric>

namespace fp8check {

Tensor part_of(const Tensor& whole, int64_t axis, int64_t first, int64_t length) {
  return gather(whole.contiguous(), axis < 0 ? axis + std::ssize(whole.shape()) : axis,
                consecutive(first, length));
}

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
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

Tensor gather(const Tensor& whole, size_t axis, const std::vector<int64_t>& indices) {
  Shape shape = whole.shape();
  shape[axis] = std::ssize(indices);
  Tensor kept(whole.dtype(), shape);
  const int64_t step = whole.strides()[axis];
  const std::byte* from = whole.data();
  for (std::byte* to = kept.data(); to < kept.data() + kept.size() * size_of(kept.dtype());) {
    // Consecutive indices are copied together.
    for (size_t i = 0, end = 0; i < indices.size(); i = end) {
      for (end = i + 1; end < indices.size() && indices[end] == indices[end - 1] + 1;) ++end;
      to = std::copy_n(from + indices[i] * step, (end - i) * step, to);
    }
    from += whole.shape()[axis] * step;
  }
  return kept;
}

std::vector<int64_t> consecutive(int64_t first, int64_t length) {
  std::vector<int64_t> indices(length);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

std::vector<int64_t> integers_in(const Tensor& tensor) {
  std::vector<int64_t> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const uint64_t code = tensor.code(i);
    values[i] =
        tensor.dtype() == Dtype::int32 ? static_cast<int32_t>(code) : static_cast<int64_t>(code);
  }
  return values;
}

int64_t elements_in(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

}  // namespace fp8check
