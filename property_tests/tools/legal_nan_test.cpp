// NaN that a right kernel makes on the way to its result.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "tools/subjects.h"

namespace fp8check::testing {
namespace {

Tensor holding(Dtype dtype, const Shape& shape, const std::vector<double>& first_values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < std::ssize(first_values); ++i) tensor.set_value(i, first_values[i]);
  return tensor;
}

TEST(LegalNan, AnAccumulatorThatOverflowsCancelsAnInfiniteProduct) {
  const auto status_from = [](double c) {
    std::vector<double> a(64);
    a.front() = -0x1p120;
    a.back() = INFINITY;
    return verify({"",
                   "mma",
                   "gfx950",
                   {},
                   {{"a", holding(Dtype::bf16, {1, 64}, a)},
                    {"b", holding(Dtype::bf16, {1, 64}, std::vector(64, 1.0))},
                    {"c", holding(Dtype::f32, {1, 1}, {c})},
                    {"out", holding(Dtype::f32, {1, 1}, {NAN})}},
                   {}})
        .status;
  };
  EXPECT_EQ(status_from(-FLT_MAX), Status::pass);
  EXPECT_EQ(status_from(-1), Status::fail);
}

TEST(LegalNan, AFlushedInputMeetsAScaleThatUnderflowed) {
  const auto status_under = [](const char* recipe) {
    return verify({"",
                   "quant-token",
                   "sm_90",
                   {{"recipe", recipe}},
                   {{"x", holding(Dtype::f32, {1, 2}, {0x1p-147, -0x1p-147})},
                    {"out", holding(Dtype::e4m3fn, {1, 2}, {448, 448})},  // NaN, clamped
                    {"out_scale", holding(Dtype::f32, {1, 1}, {0})}},
                   {}})
        .status;
  };
  EXPECT_NE(status_under("aiter-hip"), Status::fail);
  EXPECT_NE(status_under("sglang-cuda"), Status::fail);
  EXPECT_EQ(status_under("aiter-triton"), Status::fail);  // it does not flush
}

}  // namespace
}  // namespace fp8check::testing
