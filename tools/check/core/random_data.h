// Random choices and tensors that the probes of several operations use.
#pragma once

#include <vector>

#include "fp8check/tensor.h"
#include "numerics/random.h"

namespace fp8check {

template <class T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.below(std::ssize(choices))];
}

template <class T>
const T& one_of(Random& random, const std::vector<T>& choices) {
  return choices[random.below(std::ssize(choices))];
}

// The numbers below `count`, in a random order.
std::vector<int64_t> shuffled(int64_t count, Random& random);

// Bell-shaped f32 values. Rows differ in size, and one channel in 64 is up to `outlier` times
// larger than the rest.
Tensor random_matrix(int64_t rows, int64_t k, double size, double outlier, Random random);

// Bell-shaped values with outlier channels.
Tensor random_activations(Dtype dtype, int64_t rows, int64_t columns, Random random);

// Random values with every bit of the format in use, of either sign and from 1/2 to 2.
Tensor random_factors(Dtype dtype, const Shape& shape, Random& random);

}  // namespace fp8check
