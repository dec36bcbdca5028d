#include "numerics/random.h"

#include <gtest/gtest.h>

#include <set>

namespace fp8check::random_test {
namespace {

// Golden files depend on these values, which were computed with Python's integers.
TEST(Random, GivesPinnedValues) {
  EXPECT_EQ(Random(0).bits(), 0xE220A8397B1DCDAFU);  // SplitMix64's first output
  Random random(42);
  EXPECT_EQ(random.bits(), 0x989b3f130a063869U);
  EXPECT_EQ(random.below(1000), 160);
  EXPECT_EQ(random.between(-5, 5), -4);
  EXPECT_EQ(random.sign(), 1);
  EXPECT_EQ(random.uniform(), 0x1.f62d40dca5d82p-1);
  EXPECT_EQ(random.normal(), 0x1.15bcaf86cdef5p+0);
  EXPECT_EQ(random.fork(7).bits(), 0x902fc0b492978c5dU);
}

TEST(Random, BetweenReachesBothEndsAndNoMore) {
  Random random(1);
  std::set<int> seen;
  for (int i = 0; i < 200; ++i) seen.insert(random.between(-1, 2));
  EXPECT_EQ(seen, (std::set<int>{-1, 0, 1, 2}));
}

TEST(Random, NormalHasMeanZeroAndVarianceOne) {
  constexpr int kCount = 100000;
  Random random(1);
  double sum = 0;
  double squares = 0;
  for (int i = 0; i < kCount; ++i) {
    const double x = random.normal();
    sum += x;
    squares += x * x;
  }
  EXPECT_NEAR(sum / kCount, 0, 0.02);
  EXPECT_NEAR(squares / kCount, 1, 0.02);
}

}  // namespace
}  // namespace fp8check::random_test
