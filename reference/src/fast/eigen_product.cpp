// The linker keeps one copy of an inline function, whatever instructions it was compiled for. So
// each build of this file renames Eigen's namespace, and the file includes nothing else.
#include "fast/eigen_product.h"

#ifndef FP8CHECK_ISA
#define FP8CHECK_ISA baseline
#endif

#include <Eigen/Core>

namespace fp8check::fast::FP8CHECK_ISA {

template <class T>
void eigen_product(const Product<T>& product) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Map<const Matrix> a(product.a, product.m, product.k);
  Eigen::Map<Matrix> c(product.c, product.m, product.n);
  if (product.b_along_k) {
    c.noalias() = a * Eigen::Map<const Matrix>(product.b, product.n, product.k).transpose();
  } else {
    c.noalias() = a * Eigen::Map<const Matrix>(product.b, product.k, product.n);
  }
}

template void eigen_product(const Product<float>&);
template void eigen_product(const Product<double>&);

}  // namespace fp8check::fast::FP8CHECK_ISA
