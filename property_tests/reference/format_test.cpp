#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <set>

#include "fp8check/error.h"
#include "numerics/format_traits.h"
#include "numerics/random.h"
#include "oracle/oracle.h"

namespace fp8check::format_test {
namespace {

using enum Dtype;

bool same(double x, double y) {
  return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
}

// Both signs of `magnitude`, under each rounding and overflow rule.
void check_encode(Dtype dtype, double magnitude) {
  for (const double x : {magnitude, -magnitude}) {
    for (const Rounding rounding : {Rounding::nearest_even, Rounding::nearest_away,
                                    Rounding::toward_zero, Rounding::up, Rounding::down}) {
      for (const Overflow overflow : {Overflow::saturate, Overflow::ieee}) {
        const uint32_t got = encode(dtype, x, rounding, overflow);
        const uint32_t expected = oracle::encode(dtype, x, rounding, overflow);
        ASSERT_TRUE(got == expected ||
                    same(oracle::decode(dtype, got), oracle::decode(dtype, expected)))
            << fmt::format("{} of {:a}, rounding {}, overflow {}: {:#x}, not {:#x}", name_of(dtype),
                           x, static_cast<int>(rounding), static_cast<int>(overflow), got,
                           expected);
      }
    }
  }
}

// A code's value and the midpoint above it, each with the doubles on either side.
void check_boundaries(Dtype dtype, uint32_t code) {
  const double low = oracle::decode(dtype, code);
  if (!std::isfinite(low) || std::signbit(low)) return;
  double high = oracle::decode(dtype, code + 1);
  if (!std::isfinite(high)) {
    high = dtype == e8m0 ? 2 * low : 2 * low - oracle::decode(dtype, code - 1);
  }
  for (const double x : {low, (low + high) / 2, high}) {
    for (const double toward : {0.0, x, DBL_MAX}) check_encode(dtype, std::nextafter(x, toward));
  }
}

void check_codes(Dtype dtype, uint32_t stride) {
  const uint32_t last = format_of(dtype).largest_code;
  for (uint32_t code = 0; code < last && !::testing::Test::HasFailure(); code += stride) {
    check_boundaries(dtype, code);
  }
  const uint32_t least_normal = 1U << format_of(dtype).fraction_bits;
  for (const uint32_t code : {1U, least_normal - 1, least_normal, last - 1, last}) {
    check_boundaries(dtype, code);
  }
  for (const double x :
       {DBL_TRUE_MIN, DBL_MIN, 0x1p-200, 0x1p200, DBL_MAX, HUGE_VAL, std::nan("")}) {
    check_encode(dtype, x);
  }
}

TEST(Format, DecodesEveryCode) {
  for (const Dtype dtype : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, e8m0, f16, bf16, int8, uint8}) {
    for (uint32_t code = 0; code < 1U << 8 * size_of(dtype); ++code) {
      ASSERT_TRUE(same(decode(dtype, code), oracle::decode(dtype, code)))
          << name_of(dtype) << " " << code;
    }
  }
  EXPECT_EQ(decode(int32, 0x80000000), -0x1p31);
  EXPECT_EQ(decode(int64, ~uint64_t{0}), -1);
}

TEST(Format, RoundsAtEveryBoundaryOfTheByteFormats) {
  for (const Dtype dtype : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, e8m0}) check_codes(dtype, 1);
}

TEST(Format, RoundsAtSampledBoundariesOfTheWiderFormats) {
  check_codes(f16, 61);
  check_codes(bf16, 61);
  check_codes(f32, 4000037);
}

TEST(SlowFormat, RoundsAtEveryBoundaryOfF16) { check_codes(f16, 1); }
TEST(SlowFormat, RoundsAtEveryBoundaryOfBf16) { check_codes(bf16, 1); }

TEST(Format, AgreesWithTheProcessorOnF32AndSoDoesTheOracle) {
  Random random(1);
  for (int i = 0; i < 20000; ++i) {
    const double x = std::ldexp(random.normal(), random.between(-155, 130));
    const auto rounded = static_cast<float>(x);
    const auto code = std::bit_cast<uint32_t>(rounded);
    ASSERT_EQ(nearest_code(f32, x), code) << x;
    ASSERT_EQ(oracle::encode(f32, x, Rounding::nearest_even, Overflow::ieee), code) << x;
    ASSERT_TRUE(same(decode(f32, code), rounded) && same(oracle::decode(f32, code), rounded));
  }
}

TEST(Format, HasTheSpecifiedEnds) {
  EXPECT_EQ(decode(e4m3fn, 0x7E), 448);
  EXPECT_EQ(decode(e4m3fn, 1), 0x1p-9);
  EXPECT_EQ(decode(e5m2, 0xFC), -INFINITY);
  EXPECT_EQ(decode(e4m3fnuz, 0x7F), 240);
  EXPECT_EQ(decode(e5m2fnuz, 1), 0x1p-17);
  EXPECT_EQ(decode(e8m0, 0), 0x1p-127);
  EXPECT_EQ(nearest_code(e4m3fn, 464), 0x7E);
  EXPECT_EQ(nearest_code(e4m3fn, 465), 0x7F);
  EXPECT_EQ(nearest_code(e4m3fnuz, -0.0), 0);
  EXPECT_EQ(nearest_code(e5m2fnuz, -INFINITY), 0x80);
  EXPECT_THROW(nearest_code(int8, 1), Error);
}

TEST(Format, CountsUlpsAsTheValuesInBetween) {
  for (const Dtype dtype : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, e8m0, int8}) {
    std::set<double> values;
    for (uint32_t code = 0; code < 256; ++code) {
      if (!std::isnan(oracle::decode(dtype, code))) values.insert(oracle::decode(dtype, code));
    }
    const auto rank = [&](uint32_t code) {
      const double x = oracle::decode(dtype, code);
      return std::isnan(x) ? x : static_cast<double>(std::distance(values.begin(), values.find(x)));
    };
    for (uint32_t pair = 0; pair < 65536; pair += 7) {
      const double x = rank(pair / 256);
      const double y = rank(pair % 256);
      const double with_nan = std::isnan(x) && std::isnan(y) ? 0 : INFINITY;
      ASSERT_EQ(ulp_distance(dtype, pair / 256, pair % 256),
                std::isnan(x - y) ? with_nan : std::abs(x - y))
          << name_of(dtype) << " " << pair;
    }
  }
  EXPECT_EQ(ulp_distance(f32, 0x80000001, 2), 3);
  EXPECT_EQ(ulp_distance(bf16, 0x8000, 0), 0);
  EXPECT_EQ(ulp_at(bf16, -3), 0x1p-6);
  EXPECT_EQ(ulp_at(f16, 0), 0x1p-24);
}

TEST(Format, HasAConsistentTable) {
  EXPECT_EQ(fp8_dtypes(), (std::vector{e4m3fn, e5m2, e4m3fnuz, e5m2fnuz}));
  for (const Dtype dtype : all_dtypes()) {
    SCOPED_TRACE(name_of(dtype));
    const Format& format = format_of(dtype);
    EXPECT_EQ(parse_dtype(format.safetensors_name), dtype);
    EXPECT_EQ(sibling_of(sibling_of(dtype)), dtype);
    EXPECT_EQ(sibling_of(dtype) != dtype, is_fp8(dtype));
    EXPECT_EQ(format_of(sibling_of(dtype)).fraction_bits, format.fraction_bits);
    if (dtype == Dtype::f64) continue;  // no kernel writes it
    const uint64_t poison =
        uint64_t{0x0101010101010101} * format.poison_byte() >> (64 - 8 * format.bytes());
    EXPECT_EQ(std::isnan(oracle::decode(dtype, poison)), format.has_nan());
  }
}

// FP4 is no Dtype, but its row is all that the routines need. The values are those of the OCP
// Microscaling Formats specification.
constexpr Format kE2m1{"e2m1", "F4", FormatClass::element, 4, 1, 1, Specials::none, 0x7, 0};
constexpr std::array kE2m1Values{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};

// Under both overflow rules, and for both signs. Bit 3 is the sign.
void expect_e2m1_code(double magnitude, Rounding rounding, uint32_t code) {
  const Rounding mirrored = rounding == Rounding::up     ? Rounding::down
                            : rounding == Rounding::down ? Rounding::up
                                                         : rounding;
  for (const Overflow overflow : {Overflow::saturate, Overflow::ieee}) {
    EXPECT_EQ(encode(kE2m1, magnitude, rounding, overflow), code) << magnitude;
    EXPECT_EQ(encode(kE2m1, -magnitude, mirrored, overflow), code + 8) << -magnitude;
  }
}

TEST(E2m1, HasSixteenNumbersAndNoNan) {
  EXPECT_EQ(kE2m1.bytes(), 1);
  for (uint32_t code = 0; code < 8; ++code) {
    EXPECT_TRUE(same(decode(kE2m1, code), kE2m1Values[code])) << code;
    EXPECT_TRUE(same(decode(kE2m1, code + 8), -kE2m1Values[code])) << code;
    EXPECT_EQ(ulp_distance(kE2m1, code, code + 8), 2 * code);
  }
  EXPECT_FALSE(kE2m1.has_nan());
  EXPECT_THROW(encode(kE2m1, NAN, Rounding::nearest_even, Overflow::saturate), Error);
  EXPECT_EQ(ulp_distance(kE2m1, kE2m1.poison_byte(), 0xF), INFINITY);
}

TEST(E2m1, RoundsAtEveryBoundary) {
  using enum Rounding;
  constexpr std::array<uint32_t, 7> kTiesToEven{0, 2, 2, 4, 4, 6, 6};
  for (uint32_t code = 0; code < 7; ++code) {
    const double low = kE2m1Values[code];
    const double high = kE2m1Values[code + 1];
    const double tie = (low + high) / 2;
    for (const Rounding rounding : {nearest_even, nearest_away, toward_zero, up, down}) {
      expect_e2m1_code(low, rounding, code);
    }
    expect_e2m1_code(tie, nearest_even, kTiesToEven[code]);
    expect_e2m1_code(tie, nearest_away, code + 1);
    expect_e2m1_code(std::nextafter(tie, low), nearest_even, code);
    expect_e2m1_code(std::nextafter(tie, high), nearest_even, code + 1);
    expect_e2m1_code(std::nextafter(high, low), toward_zero, code);
    expect_e2m1_code(std::nextafter(low, high), up, code + 1);
  }
}

TEST(E2m1, AlwaysSaturates) {
  using enum Rounding;
  for (const Rounding rounding : {nearest_even, nearest_away, toward_zero, up, down}) {
    for (const double x : {6.0, 6.5, 7.0, 8.0, DBL_MAX, HUGE_VAL}) expect_e2m1_code(x, rounding, 7);
  }
}

}  // namespace
}  // namespace fp8check::format_test
