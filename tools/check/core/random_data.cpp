#include "core/random_data.h"

#include <bit>

#include "core/tensors.h"
#include "fast/parallel.h"

namespace fp8check {

std::vector<int64_t> shuffled(int64_t count, Random& random) {
  std::vector<int64_t> order = consecutive(0, count);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

Tensor random_matrix(int64_t rows, int64_t k, double size, double outlier, Random random) {
  std::vector<double> gains(k);
  for (double& gain : gains) gain = random.below(64) == 0 ? 1 + outlier * random.uniform() : 1;
  Tensor matrix(Dtype::f32, {rows, k});
  fast::parallel_for(rows, [&](int64_t row) {
    Random own = random.fork(row);
    const double row_size = size * (0.5 + own.uniform());
    for (int64_t j = 0; j < k; ++j) {
      const auto value = static_cast<float>(own.normal() * gains[j] * row_size);
      matrix.set_code(row * k + j, std::bit_cast<uint32_t>(value));
    }
  });
  return matrix;
}

Tensor random_activations(Dtype dtype, int64_t rows, int64_t columns, Random random) {
  const Tensor wide = random_matrix(rows, columns, 1, 20, random);
  Tensor x(dtype, wide.shape());
  for (int64_t i = 0; i < x.size(); ++i) x.set_value(i, wide.value(i));
  return x;
}

Tensor random_factors(Dtype dtype, const Shape& shape, Random& random) {
  Tensor factors(dtype, shape);
  for (int64_t i = 0; i < factors.size(); ++i) {
    const double sign = random.sign();
    factors.set_value(i, sign * (0.5 + 1.5 * random.uniform()));
  }
  return factors;
}

}  // namespace fp8check
