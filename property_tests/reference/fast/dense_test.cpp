#include "fast/dense.h"

#include <vector>

#include "fast/gemm.h"
#include "fast/vectorised.h"
#include "reference/fast/targets.h"

namespace fp8check::fast::dense_test {
namespace {

// Small integers, so that every sum is exact. Rows are padded, and the padding must stay.
template <class T>
void expect_product(int64_t m, int64_t n, int64_t k) {
  Random random(m + n + k);
  std::vector<T> a(m * (k + 1));
  for (T& x : a) x = static_cast<T>(random.between(-9, 9));
  Panels<T> b(k, n);
  const int64_t stride = b.columns() + 3;
  std::vector<T> expected(m * stride, 7);
  for (int64_t i = 0; i < m; ++i) std::fill_n(&expected[i * stride], b.columns(), 0);
  for (int64_t l = 0; l < k; ++l) {
    for (int64_t j = 0; j < n; ++j) {
      const T x = b.at(l, j) = static_cast<T>(random.between(-9, 9));
      for (int64_t i = 0; i < m; ++i) expected[i * stride + j] += a[i * (k + 1) + l] * x;
    }
  }
  on_every_target([&] {
    std::vector<T> c(expected.size(), 7);
    multiply({a.data(), k + 1}, b, m, {c.data(), stride});
    EXPECT_EQ(c, expected) << m << "x" << n << "x" << k;
  });
}

TEST(FastDense, MultipliesAnyShape) {
  for (const int64_t m : {1, 2, 5, 6, 15}) {
    for (const int64_t n : {1, 32, 70}) {
      expect_product<float>(m, n, m * n % 37);
      expect_product<double>(m, n, m * n % 37);
    }
  }
}

// Sums of e4m3 products are exact in f64, in any order.
TEST(FastDense, DotProductsOfCodesAreExact) {
  Random random(1);
  for (const int64_t k : {1, 72, 128, 257}) {
    const Tensor a = random_codes(random, Dtype::e4m3fn, 19, k, Fill::finite_codes);
    const Tensor b = random_codes(random, Dtype::e4m3fn, 35, k, Fill::finite_codes);
    constexpr int64_t kStride = 48;
    std::vector<double> expected(19 * kStride);
    for (int64_t at = 0; at < a.size(); ++at) {
      for (int64_t j = 0; j < 35; ++j) {
        expected[at / k * kStride + j] += a.value(at) * b.value(j * k + at % k);
      }
    }
    on_every_target([&] {
      std::vector<double> sums(expected.size(), 1);
      dot_products(a, b, {sums.data(), kStride});
      EXPECT_EQ(sums, expected) << k;
    });
  }
}

TEST(FastVectorised, FoldsEveryTermWithTheSameBitsOnEveryTarget) {
  Random random(2);
  for (const int64_t count : {0, 1, 63, 64, 65, 1000}) {
    std::vector<double> x(count);
    for (double& value : x) value = random.normal();
    std::vector<double> sums;
    on_every_target([&] {
      const auto [indices, sum] = fold_over(count, [&](int64_t i) {
        return std::array{static_cast<double>(i + 1), x[i] * x[i]};
      });
      EXPECT_EQ(indices, count * (count + 1) / 2);
      sums.push_back(sum);
    });
    EXPECT_EQ(sums, std::vector(sums.size(), sums.front()));
  }
}

}  // namespace
}  // namespace fp8check::fast::dense_test
