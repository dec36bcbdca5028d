#include "fast/dense.h"

#include <cmath>

#include "fast/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fast/dense.cpp"
#include <hwy/foreach_target.h>  // before highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

#if defined(FP8CHECK_EIGEN_X86) && HWY_TARGET <= HWY_AVX3
namespace isa = avx512;
#elif defined(FP8CHECK_EIGEN_X86) && HWY_TARGET == HWY_AVX2
namespace isa = avx2;
#else
namespace isa = baseline;
#endif

void compute_f32(const Product<float>& product) { isa::eigen_product(product); }
void compute_f64(const Product<double>& product) { isa::eigen_product(product); }

void least_sums_of(const Product<int16_t>& operands, int16_t most) {
  const auto [a, b, c, m, n, k, unused] = operands;
  constexpr hn::CappedTag<int16_t, kLeastSumColumns> kI16;
  constexpr int64_t kLanes = hn::MaxLanes(kI16);
  constexpr int64_t kVectors = kLeastSumColumns / kLanes;
  for (int64_t j = 0; j < n; j += kLeastSumColumns) {
    for (int64_t i = 0; i < m; ++i) {
      hn::Vec<decltype(kI16)> least[kVectors];
      for (auto& x : least) x = hn::Set(kI16, most);
      for (int64_t l = 0; l < k; ++l) {
        const auto left = hn::Set(kI16, a[i * k + l]);
        for (int64_t v = 0; v < kVectors; ++v) {
          least[v] = hn::Min(least[v], hn::Add(left, hn::LoadU(kI16, b + l * n + j + v * kLanes)));
        }
      }
      for (int64_t v = 0; v < kVectors; ++v) hn::StoreU(least[v], kI16, c + i * n + j + v * kLanes);
    }
  }
}

// Highway's MulAdd rounds twice on a target without FMA. The compiler vectorises this on the rest.
void fma_of(const float* x, const float* y, float* z, int64_t count) {
  for (int64_t i = 0; i < count; ++i) z[i] = std::fmaf(x[i], y[i], z[i]);
}

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8check::fast {

HWY_EXPORT(compute_f32);
HWY_EXPORT(compute_f64);
HWY_EXPORT(least_sums_of);
HWY_EXPORT(fma_of);

void compute(const Product<float>& product) { HWY_DYNAMIC_DISPATCH(compute_f32)(product); }
void compute(const Product<double>& product) { HWY_DYNAMIC_DISPATCH(compute_f64)(product); }

void least_sums(const Product<int16_t>& operands, int16_t most) {
  HWY_DYNAMIC_DISPATCH(least_sums_of)(operands, most);
}

void fused_multiply_add(const float* x, const float* y, float* z, int64_t count) {
  HWY_DYNAMIC_DISPATCH(fma_of)(x, y, z, count);
}

}  // namespace fp8check::fast
#endif
