#include "fast/cast.h"

#include <bit>
#include <cfloat>

#include "reference/fast/targets.h"

namespace fp8check::fast::cast_test {
namespace {

using enum Dtype;
constexpr std::array kFloats{e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, e8m0, f16, bf16, f32};

// Every code of a narrow format. For f32, each bf16 with the low bits that decide a rounding.
Tensor hard_inputs(Dtype dtype) {
  constexpr std::array kLowBits{0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF};
  Tensor x(dtype, {dtype == f32 ? std::ssize(kLowBits) << 16 : 1 << 8 * size_of(dtype)});
  for (int64_t i = 0; i < x.size(); ++i) {
    x.set_code(i, dtype == f32 ? i % 65536 << 16 | kLowBits[i / 65536] : i);
  }
  return x;
}

// Each bf16, each tie between two, and the doubles beside those. Some are beyond f32's range.
Tensor hard_doubles() {
  std::vector values{DBL_MAX, -DBL_MAX, DBL_MIN, 0x1p128, 0x1.ffffffp127, 0x1p-150, -0x1p-151};
  for (uint32_t i = 0; i < 1 << 17; ++i) {
    const double x = std::bit_cast<float>(i << 15);
    values.insert(values.end(), {x, std::nextafter(x, 0.0), std::nextafter(x, 2 * x)});
  }
  return Tensor::copy_of(f64, {std::ssize(values)}, values.data());
}

void expect_the_scalar_codes(const Tensor& x, Dtype to, Rounding rounding, Overflow overflow) {
  const auto model = [=](double value) { return encode(to, value, rounding, overflow); };
  Tensor expected(to, x.shape());
  for (int64_t i = 0; i < x.size(); ++i) expected.set_code(i, model(x.value(i)));
  on_every_target([&] {
    const Tensor codes = cast(x, to, rounding, model);
    const std::byte* end = codes.data() + x.size() * size_of(to);
    const std::byte* wrong = std::mismatch(codes.data(), end, expected.data()).first;
    ASSERT_EQ(wrong, end) << name_of(x.dtype()) << " " << std::hexfloat
                          << x.value((wrong - codes.data()) / size_of(to)) << " to " << name_of(to)
                          << ", rounding " << static_cast<int>(rounding);
  });
}

void expect_every_cast_of(const Tensor& x) {
  using enum Rounding;
  for (const Dtype to : kFloats) {
    for (const Rounding rounding : {nearest_even, nearest_away, toward_zero, up, down}) {
      expect_the_scalar_codes(x, to, rounding, Overflow::ieee);
      expect_the_scalar_codes(x, to, rounding, Overflow::saturate);
    }
  }
}

TEST(FastCast, HasTheScalarCodesForEveryNarrowInput) {
  for (const Dtype from : kFloats) {
    if (from != f32) expect_every_cast_of(hard_inputs(from));
  }
}

TEST(FastCast, HasTheScalarCodesAtEveryTieOfAnF32) { expect_every_cast_of(hard_inputs(f32)); }

TEST(FastCast, RoundsAnF64OnlyOnce) { expect_every_cast_of(hard_doubles()); }

// A short tensor goes through the encoder, and not through its table.
TEST(FastCast, HasTheScalarCodesForShortUnalignedViews) {
  Random random(1);
  const Tensor bytes = random_codes(random, uint8, 1, 20001, Fill::all_codes);
  for (const int64_t length : {0, 1, 31, 32, 33, 2049, 5000}) {
    expect_every_cast_of(bytes.view(f32, {length}, 1));
  }
}

TEST(FastCast, RoundsALargeIntegerOnlyOnce) {
  constexpr int64_t kTie = (int64_t{1} << 60) + (int64_t{1} << 36);  // between two f32s
  const std::array values{kTie, kTie + 1, -kTie - 1};
  const Tensor codes = cast(Tensor::copy_of(int64, {3}, values.data()), f32, Rounding::nearest_even,
                            [](double x) { return nearest_code(f32, x); });
  EXPECT_EQ(codes.value(0), 0x1p60);
  EXPECT_EQ(codes.value(1), 0x1.000002p60);
  EXPECT_EQ(codes.value(2), -0x1.000002p60);
}

TEST(FastCast, DecodesAndCountsUlpsAsTheScalarFunctionsDo) {
  Random random(2);
  for (const Dtype dtype : all_dtypes()) {
    SCOPED_TRACE(name_of(dtype));
    const Tensor x = random_codes(random, dtype, 3, 7001, Fill::all_codes);
    const Tensor y = random_codes(random, dtype, 3, 7001, Fill::all_codes);
    on_every_target([&] {
      const Tensor values = decoded(x);
      const Tensor distances = ulp_distances(x, y);
      for (int64_t i = 0; i < x.size(); ++i) {
        ASSERT_EQ(ulp_distance(f64, values.code(i), std::bit_cast<uint64_t>(x.value(i))), 0);
        ASSERT_EQ(distances.value(i), ulp_distance(dtype, x.code(i), y.code(i))) << i;
      }
    });
  }
}

}  // namespace
}  // namespace fp8check::fast::cast_test
