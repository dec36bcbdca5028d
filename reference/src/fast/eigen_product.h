// Eigen picks its instructions when it is compiled, so eigen_product.cpp is compiled once for each
// of these namespaces. dense.cpp chooses among them.
#pragma once

#include <cstdint>

namespace fp8check::fast {

// The operands of c[i * n + j] = sum over l of a[i * k + l] * b[j * k + l].
template <class T>
struct Product {
  const T* a;
  const T* b;
  T* c;
  int64_t m, n, k;
  bool b_along_k = true;  // false: b[l * n + j]
};

namespace baseline {
template <class T>
void eigen_product(const Product<T>& product);
}
namespace avx2 {
template <class T>
void eigen_product(const Product<T>& product);
}
namespace avx512 {
template <class T>
void eigen_product(const Product<T>& product);
}

}  // namespace fp8check::fast
