#include "fp8check/tensor.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "fp8check/error.h"

namespace fp8check::tensor_test {
namespace {

using Values = std::vector<double>;

Values values_of(const Tensor& tensor) {
  Values values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = tensor.value(i);
  return values;
}

Tensor two_by_three() {
  constexpr std::array<float, 6> kValues{0, 1, 2, 3, 4, 5};
  return Tensor::copy_of(Dtype::f32, {2, 3}, kValues.data());
}

TEST(Tensor, StartsAsContiguousZeros) {
  const Tensor tensor(Dtype::bf16, {2, 1, 3});
  EXPECT_EQ(tensor.strides(), (Shape{6, 6, 2}));
  EXPECT_EQ(values_of(tensor), Values(6));
  EXPECT_EQ(values_of(Tensor(Dtype::f32, {})), Values(1));
  EXPECT_EQ(Tensor(Dtype::f32, {4, 0}).size(), 0);
}

TEST(Tensor, ViewsFollowTheirStrides) {
  const Tensor base = two_by_three();
  const auto check = [](const Tensor& view, const Values& expected) {
    EXPECT_EQ(values_of(view), expected);
    EXPECT_EQ(values_of(view.contiguous()), expected);
    EXPECT_EQ(view.contiguous().strides().back(), 4);
  };
  check(base.view(Dtype::f32, {3, 2}, 0, {4, 12}), {0, 3, 1, 4, 2, 5});
  check(base.view(Dtype::f32, {2, 2}, 4, {12, 4}), {1, 2, 4, 5});
  check(base.view(Dtype::f32, {2, 2}, 20, {0, -8}), {5, 3, 5, 3});
  check(base.view(Dtype::f32, {2, 0}, 0, {12, 8}), {});
}

TEST(Tensor, AViewSharesItsStorageAndKeepsItAlive) {
  Tensor base = two_by_three();
  Tensor column = base.view(Dtype::f32, {2}, 4, {12});
  column.set_value(1, 9);
  EXPECT_EQ(base.value(4), 9);
  base = {};
  EXPECT_EQ(values_of(column), (Values{1, 9}));
}

TEST(Tensor, RoundsAndSaturatesWhatItStores) {
  const auto stored = [](Dtype dtype, double x) {
    Tensor tensor(dtype, {1});
    tensor.set_value(0, x);
    return tensor.value(0);
  };
  EXPECT_EQ(stored(Dtype::bf16, 257), 256);
  EXPECT_EQ(stored(Dtype::int8, 2.5), 2);
  EXPECT_EQ(stored(Dtype::int8, -300), -128);
  EXPECT_EQ(stored(Dtype::uint8, -1), 0);
  EXPECT_EQ(stored(Dtype::int32, INFINITY), INT32_MAX);
  EXPECT_EQ(stored(Dtype::int64, -0x1p40), -0x1p40);
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_THROW(Tensor(Dtype::f32, {2, -1}), Error);
  EXPECT_THROW(Tensor(Dtype::f32, {INT64_MAX, INT64_MAX, 0}), Error);
  EXPECT_THROW((void)two_by_three().view(Dtype::f32, {2, 3}, 0, {4}), Error);
}

}  // namespace
}  // namespace fp8check::tensor_test
