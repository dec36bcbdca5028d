#include <fp8check/numerics.h>
#include <gtest/gtest.h>

#include <vector>

namespace {

namespace numerics = fp8check::numerics;
using fp8check::Dtype;
using fp8check::Tensor;

Tensor doubles(const fp8check::Shape& shape, const std::vector<double>& values) {
  return Tensor::copy_of(Dtype::f64, shape, values.data());
}

TEST(Numerics, CastsAStridedView) {
  const Tensor x = doubles({2, 2}, {1.3, 500, 1.0625, -1e-9});
  const Tensor transposed = x.view(Dtype::f64, {2, 2}, 0, {8, 16});
  const Tensor codes = numerics::cast(transposed, Dtype::e4m3fn, fp8check::Overflow::saturate);
  EXPECT_EQ(codes.value(0), 1.25);
  EXPECT_EQ(codes.value(1), 1);  // a tie, to even
  EXPECT_EQ(codes.value(2), 448);
  EXPECT_EQ(codes.code(3), 0x80);
  EXPECT_EQ(numerics::ulp_distance(codes, doubles({2, 2}, {1.5, 1, 448, 0})).value(0), 2);
}

TEST(Numerics, QuantizesAndMultiplies) {
  using enum numerics::Granularity;
  const auto a = numerics::quantize(doubles({1, 2}, {896, 3}), token);
  const auto b = numerics::quantize(doubles({1, 2}, {0.5, 112}), tensor);
  EXPECT_EQ(a.scales.value(0), 2);
  EXPECT_EQ(numerics::dequantize(a, token).value(1), 3);
  const Tensor out =
      numerics::gemm(a.codes, b.codes, "h100", {.a_scale = a.scales, .b_scale = b.scales});
  EXPECT_EQ(out.value(0), 896 * 0.5 + 3 * 112);
}

TEST(Numerics, KeepsFourteenBitsOnHopper) {
  const Tensor a = doubles({1, 2}, {256, 1});
  EXPECT_EQ(numerics::mma(a, a, "h100").value(0), 65536);
  EXPECT_EQ(numerics::mma(a, a, "cpu").value(0), 65537);
}

TEST(Numerics, TakesAttentionsOptions) {
  // All logits are zero, so a row is the mean of the values that it sees.
  const Tensor zeros(Dtype::e4m3fn, {1, 3, 1, 1});
  const Tensor v = doubles({1, 3, 1, 1}, {2, 4, 16});
  const Tensor out = numerics::attention(zeros, zeros, v, "h100",
                                         {.v_scale = doubles({}, {0.5}),
                                          .causal = true,
                                          .window = 2,
                                          .softmax_scale = 1,
                                          .p_scale = 128,
                                          .out_dtype = Dtype::f32,
                                          .schedule = "built-in"});
  EXPECT_EQ(out.dtype(), Dtype::f32);
  EXPECT_EQ(out.value(0), 1);
  EXPECT_EQ(out.value(1), 1.5);
  EXPECT_EQ(out.value(2), 5);
}

TEST(Numerics, ThrowsItsOwnErrors) {
  EXPECT_THROW(numerics::to_layout(doubles({2}, {1, 2}), fp8check::Layout::transposed),
               fp8check::Error);
}

}  // namespace
