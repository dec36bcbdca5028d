#include "fast/multiply.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <vector>

#include "reference/fast/targets.h"
#include "units/arch.h"

namespace fp8check::fast::multiply_test {
namespace {

struct Side {
  Tensor codes;  // with unused codes at the end of each row
  std::vector<uint8_t> scales;
  int64_t blocks;

  [[nodiscard]] Row row(int64_t i) const {
    return {codes.dtype(), codes.data() + i * codes.strides()[0],
            scales.empty() ? nullptr : &scales[i * blocks]};
  }
  [[nodiscard]] Panel panel() const {
    return {row(0), codes.shape()[0], codes.strides()[0], blocks};
  }
};

// `spread` is how far e8m0 scales stray from 1; 0 for no scales.
Side random_side(Random& random, Dtype dtype, int64_t rows, int64_t k, Fill fill, int spread) {
  Side side{random_codes(random, dtype, rows, k + random.between(1, 3), fill), {}, k / 32 + 1};
  for (int64_t i = 0; spread > 0 && i < rows * side.blocks; ++i) {
    side.scales.push_back(static_cast<uint8_t>(127 + random.between(1 - spread, spread)));
  }
  return side;
}

float random_c(Random& random, int kind) {
  constexpr std::array<uint32_t, 10> kEdges{0,          0x80000000, 1,          0x807FFFFF,
                                            0x7F7FFFFF, 0x7F800000, 0xFF800000, 0x7F800001,
                                            0xFFC00A3D, 0xFF7FFFFF};
  if (kind == 0) return 0;
  if (kind == 1) return static_cast<float>(random.normal() * pow2(random.between(-20, 20)));
  if (kind == 2)
    return static_cast<float>(random.sign() * (1 + random.uniform()) *
                              pow2(random.between(-50, 60)));
  return std::bit_cast<float>(random.below(4) == 0 ? kEdges[random.below(kEdges.size())]
                                                   : static_cast<uint32_t>(random.bits()));
}

void expect_scalar_bits(const Unit& unit, const Side& a, const Side& b, int64_t k,
                        const std::vector<float>& c) {
  const int64_t n = b.codes.shape()[0];
  std::vector<uint32_t> expected;
  for (int64_t i = 0; i < std::ssize(c); ++i) {
    expected.push_back(
        dot(unit, a.row(i / n), b.row(i % n), k, Dtype::f32, std::bit_cast<uint32_t>(c[i])));
  }
  on_every_target([&] {
    std::vector<float> got = c;
    multiply(unit, a.panel(), b.panel(), k, got.data());
    for (int64_t i = 0; i < std::ssize(c); ++i) {
      ASSERT_EQ(std::bit_cast<uint32_t>(got[i]), expected[i])
          << fmt::format("element {},{} from c = {:a}", i / n, i % n, c[i]);
    }
  });
}

void check_random_case(const Unit& unit, Dtype a_type, Dtype b_type, uint64_t seed) {
  Random random(seed);
  const int64_t m = random.between(1, seed % 4 == 0 ? 20 : 6);
  const int64_t n = random.between(1, 20);
  const int64_t k = random.between(0, seed % 3 == 0 ? 280 : 40);
  const auto fill = static_cast<Fill>(seed % kFills);
  const int spread = std::array{0, 0, 0, 4, 70, 128}[random.below(6)];
  const Side a = random_side(random, a_type, m, k, fill, spread);
  const Side b = random_side(random, b_type, n, k, fill, spread);
  const int kind = random.between(0, 3);
  std::vector<float> c(m * n);
  for (float& x : c) x = random_c(random, kind);
  SCOPED_TRACE(fmt::format("{} on {} x {}, {}x{}x{}, seed {}", unit.name, name_of(a_type),
                           name_of(b_type), m, n, k, seed));
  expect_scalar_bits(unit, a, b, k, c);
}

void check_every_unit(int cases) {
  uint64_t seed = 0;
  for (const Arch& arch : all_archs()) {
    SCOPED_TRACE(arch.name);
    for (const Dtype a : {arch.e4m3, arch.e5m2, Dtype::f16, Dtype::bf16}) {
      for (const Dtype b : {arch.e4m3, arch.e5m2, Dtype::f16, Dtype::bf16}) {
        for (const Unit& unit : units_for(arch, a, b)) {
          for (int i = 0; i < cases && !::testing::Test::HasFailure(); ++i) {
            check_random_case(unit, a, b, ++seed);
          }
        }
      }
    }
  }
}

Unit random_unit(Random& random) {
  const int products = std::array{1, 2, 4, 6, 8, 12, 16, 20, 32, 64, 128}[random.below(11)];
  const std::array<Family, 5> families{
      OneWindow{products, random.between(8, 14), random.between(8, 23), random.between(-140, 0)},
      OneWindow{products, random.between(0, 42), random.between(0, 25), random.between(-200, -100)},
      InterleavedGroups{products, random.between(1, std::min(products, 3)), random.below(2) == 0},
      FlooredHalves{products, 0xFFC00001}, ExactStep{products}};
  const auto expansion = static_cast<Expansion>(std::max(0, random.between(-3, 2)));
  return {"random", families[random.below(families.size())], Evidence::assumed, expansion};
}

void check_random_units(uint64_t cases) {
  using enum Dtype;
  constexpr std::array kTypes{e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, f16, bf16};
  for (uint64_t seed = 0; seed < cases && !::testing::Test::HasFailure(); ++seed) {
    Random random(~seed);
    const Unit unit = random_unit(random);
    const Dtype a = kTypes[random.below(kTypes.size())];
    check_random_case(unit, a, kTypes[random.below(kTypes.size())], seed);
  }
}

TEST(FastMultiply, HasTheScalarBitsForEveryUnit) { check_every_unit(28); }
TEST(FastMultiply, HasTheScalarBitsForAnyParameters) { check_random_units(1000); }
TEST(SlowFastMultiply, HasTheScalarBitsForEveryUnit) { check_every_unit(600); }
TEST(SlowFastMultiply, HasTheScalarBitsForAnyParameters) { check_random_units(40000); }

// Rows of one code each: all codes, or only the finite ones.
Side every_code(Dtype dtype, bool finite) {
  const int64_t count = int64_t{1} << format_of(dtype).bits;
  Side side{Tensor(dtype, {count, 1}), {}, 0};
  for (int64_t i = 0; i < count; ++i) {
    side.codes.set_code(i, !finite || std::isfinite(decode(dtype, i)) ? i : 0);
  }
  return side;
}

TEST(FastMultiply, TakesEveryPairOfFp8Codes) {
  using enum Dtype;
  Random random(1);
  std::vector<float> c(size_t{256} * 256);
  for (float& x : c) x = random_c(random, 1);
  for (const auto& [a, b] : {std::pair{e4m3fn, e5m2}, std::pair{e5m2fnuz, e4m3fnuz}}) {
    for (const bool finite : {false, true}) {
      for (const Unit& unit : {narrow_stand_in(), exact_stand_in()}) {
        expect_scalar_bits(unit, every_code(a, finite), every_code(b, finite), 1, c);
      }
    }
  }
}

TEST(FastMultiply, TakesEvery16BitCode) {
  for (const Dtype dtype : {Dtype::f16, Dtype::bf16}) {
    Side one{Tensor(dtype, {1, 1}), {}, 0};
    one.codes.set_value(0, 1);
    expect_scalar_bits(find_arch("sm_90").half_units()[0], one, every_code(dtype, false), 1,
                       std::vector<float>(65536));
  }
}

// The sum in double loses the last product, which decides a tie.
TEST(FastMultiply, ExactStepRoundsOnce) {
  Side a{Tensor(Dtype::e5m2, {1, 3}), {}, 0};
  a.codes.set_value(0, 0x1p15);
  a.codes.set_value(1, 0x1p3);
  a.codes.set_value(2, 0x1p-16);
  on_every_target([&] {
    float c = 0;
    multiply(exact_stand_in(), a.panel(), a.panel(), 3, &c);
    EXPECT_EQ(c, 0x1p30F + 0x1p7F);
    c = 0x1p-60F;
    multiply(exact_stand_in(), a.panel(), a.panel(), 2, &c);
    EXPECT_EQ(c, 0x1p30F + 0x1p7F);
  });
}

}  // namespace
}  // namespace fp8check::fast::multiply_test
