#include <fmt/format.h>

#include "fast/multiply.h"
#include "reference/fast/targets.h"
#include "reference/members.h"
#include "units/arch.h"
#include "units/parametric_unit.h"

namespace fp8check::fast::parametric_test {
namespace {

// Operands and c, of a kind that the seed chooses.
struct Problem {
  int64_t m, n, k;
  std::array<Tensor, 2> codes;
  std::array<std::vector<uint8_t>, 2> scales;
  std::vector<float> c;

  Problem(Dtype a, Dtype b, uint64_t seed) {
    Random random(seed);
    m = random.between(1, seed % 8 == 0 ? 20 : 5);
    n = random.between(1, seed % 64 == 1 ? 150 : 20);
    k = random.between(0, seed % 3 == 0 ? 280 : 40);
    const auto fill = static_cast<Fill>(seed % kFills);
    codes = {random_codes(random, a, m, k + 1, fill), random_codes(random, b, n, k + 1, fill)};
    const int spread = std::array{0, 0, 0, 4, 70, 128}[random.below(6)];
    for (auto& bytes : scales) {
      bytes.resize(spread == 0 ? 0 : std::max(m, n) * (k / 32 + 1));
      for (uint8_t& byte : bytes) byte = 127 + random.between(1 - spread, spread);
    }
    constexpr std::array<uint32_t, 8> kEdges{0,          0x80000000, 1,          0x807FFFFF,
                                             0x7F7FFFFF, 0xFF800000, 0x7F800001, 0xFF7FFFFF};
    for (int64_t i = 0; i < m * n; ++i) {
      c.push_back(random.below(4) == 0
                      ? std::bit_cast<float>(kEdges[random.below(kEdges.size())])
                      : static_cast<float>(random.normal() * pow2(random.between(-40, 30))));
    }
  }

  [[nodiscard]] Panel panel(size_t side) const {
    const Tensor& own = codes[side];
    return {{own.dtype(), own.data(), scales[side].empty() ? nullptr : scales[side].data()},
            own.shape()[0],
            own.strides()[0],
            k / 32 + 1};
  }

  [[nodiscard]] std::vector<uint32_t> scalar(const Unit& unit) const {
    std::vector<uint32_t> results;
    for (int64_t i = 0; i < m * n; ++i) {
      results.push_back(dot(unit, panel(0).part(i / n, 1, 0).first,
                            panel(1).part(i % n, 1, 0).first, k, Dtype::f32,
                            std::bit_cast<uint32_t>(c[i])));
    }
    return results;
  }
};

TEST(ParametricUnit, ExpressesEveryKnownUnitBitForBit) {
  uint64_t seed = 0;
  for (const Arch& arch : all_archs()) {
    for (const Dtype dtype : {arch.e4m3, arch.e5m2, Dtype::f16, Dtype::bf16}) {
      for (const Unit& unit : units_for(arch, dtype, dtype)) {
        const Unit same{"parametric", as_parametric(unit), Evidence::assumed};
        EXPECT_EQ(is_narrow(same), is_narrow(unit));
        EXPECT_TRUE(bounds_hold_for(as_parametric(unit))) << arch.name << ' ' << unit.name;
        for (int i = 0; i < 56; ++i) {
          const Problem problem(dtype, dtype, ++seed);
          ASSERT_EQ(problem.scalar(same), problem.scalar(unit)) << arch.name << ", seed " << seed;
        }
      }
    }
  }
}

TEST(ParametricUnit, HasTheScalarBitsOnVectors) {
  using enum Dtype;
  constexpr std::array kTypes{e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, f16, bf16};
  for (uint64_t seed = 0; seed < 2500 && !HasFailure(); ++seed) {
    Random random(~seed);
    const Unit unit{"random", fp8check::testing::any_member(random), Evidence::assumed};
    const Dtype a = kTypes[random.below(kTypes.size())];
    const Problem problem(a, kTypes[random.below(kTypes.size())], seed);
    const std::vector<uint32_t> expected = problem.scalar(unit);
    on_every_target([&] {
      std::vector<float> got = problem.c;
      multiply(unit, problem.panel(0), problem.panel(1), problem.k, got.data());
      for (size_t i = 0; i < got.size(); ++i) {
        ASSERT_EQ(std::bit_cast<uint32_t>(got[i]), expected[i])
            << fmt::format("seed {}, element {} from c = {:a}", seed, i, problem.c[i]);
      }
    });
  }
}

TEST(ParametricUnit, BoundsDoNotHoldForUnitsThatLoseMore) {
  const auto window = [](int products, int alignment, int result) {
    return as_parametric({"", OneWindow{products, alignment, result, -133}, Evidence::assumed});
  };
  EXPECT_TRUE(bounds_hold_for(window(8, 13, 13)));
  EXPECT_FALSE(bounds_hold_for(window(4, 13, 13)));
  EXPECT_FALSE(bounds_hold_for(window(32, 12, 23)));
  EXPECT_FALSE(bounds_hold_for(window(128, 25, 12)));
  EXPECT_FALSE(bounds_hold_for(window(2, 23, 23)));
  ParametricUnit flushing = window(32, 25, 23);
  flushing.subnormal_factors = ParametricUnit::Subnormal::flushed;
  EXPECT_FALSE(bounds_hold_for(flushing));
}

}  // namespace
}  // namespace fp8check::fast::parametric_test
