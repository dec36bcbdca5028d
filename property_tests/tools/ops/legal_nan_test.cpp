// NaN that a right kernel makes on the way to its result.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "tools/subjects.h"

namespace fp8check::testing::legal_nan_test {
namespace {

TEST(LegalNan, AnAccumulatorThatOverflowsCancelsAnInfiniteProduct) {
  const auto status_from = [](double c) {
    std::vector<double> a(64);
    a.front() = -0x1p120;
    a.back() = INFINITY;
    return verify({"",
                   "mma",
                   "gfx950",
                   {},
                   {{"a", tensor_with(Dtype::bf16, {1, 64}, a)},
                    {"b", tensor_with(Dtype::bf16, {1, 64}, {1})},
                    {"c", tensor_with(Dtype::f32, {1, 1}, {c})},
                    {"out", tensor_with(Dtype::f32, {1, 1}, {NAN})}},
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
                   {{"x", tensor_with(Dtype::f32, {1, 2}, {0x1p-147, -0x1p-147})},
                    {"out", tensor_with(Dtype::e4m3fn, {1, 2}, {448, 448})},  // NaN, clamped
                    {"out_scale", tensor_with(Dtype::f32, {1, 1}, {0})}},
                   {}})
        .status;
  };
  EXPECT_NE(status_under("aiter-hip"), Status::fail);
  EXPECT_NE(status_under("sglang-cuda"), Status::fail);
  EXPECT_EQ(status_under("aiter-triton"), Status::fail);  // it does not flush
}

}  // namespace
}  // namespace fp8check::testing::legal_nan_test
