#include "fast/gemm.h"

#include <fmt/format.h>

#include "reference/fast/targets.h"
#include "reference/gemm_cases.h"
#include "support/property.h"
#include "units/arch.h"

namespace fp8check::fast::gemm_test {
namespace {

using testing::draw;
using testing::draw_flag;
using testing::draw_from;
using testing::for_all;

bool same(double x, double y) {
  return std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(y) ||
         (std::isnan(x) && std::isnan(y));
}

template <class Function>
auto each(const Tile& tile, Function function) {
  std::vector<decltype(function(0, 0))> results;
  for (int64_t i = 0; i < tile.size(); ++i) {
    results.push_back(function(tile.row + i / tile.columns, tile.column + i % tile.columns));
  }
  return results;
}

// Where compute() first fails to agree with `expected`, on any target; empty if nowhere.
template <class T, class Compute, class Agree>
std::string mismatch(const std::vector<T>& expected, Compute compute, Agree agree) {
  std::string fault;
  on_every_target([&] {
    const std::vector<T> got = compute();
    const auto at = std::mismatch(got.begin(), got.end(), expected.begin(), expected.end(), agree);
    if (at.first == got.end() && at.second == expected.end()) return;
    fault = fmt::format("element {} of {} on {}", at.first - got.begin(), expected.size(),
                        hwy::TargetName(hwy::SupportedAndGeneratedTargets()[0]));
  });
  return fault;
}

std::string replay_fault(const Gemm& gemm, const Schedule& schedule, const Tile& tile) {
  return mismatch(
      each(tile, [&](int64_t i, int64_t j) { return fp8check::replay(gemm, schedule, i, j); }),
      [&] { return replay(gemm, schedule, tile); }, same);
}

std::string estimate_fault(const Gemm& gemm, const Tile& tile) {
  const auto just_above = [](double got, double limit) {
    return same(got, limit) || (got >= limit * (1 - 1e-12) && got <= limit * (1 + 1e-4));
  };
  const auto agree = [&](const Estimate& got, const Estimate& model) {
    if (std::isnan(model.sum)) return std::isnan(got.sum) && !std::isfinite(got.narrow);
    return (same(got.sum, model.sum) || std::abs(got.sum - model.sum) <= model.error) &&
           just_above(got.error, model.error) && just_above(got.narrow, model.narrow) &&
           just_above(got.wide, model.wide) &&
           (same(got.slack, model.slack) || std::abs(got.slack - model.slack) <= model.error);
  };
  return mismatch(
      each(tile, [&](int64_t i, int64_t j) { return fp8check::estimate(gemm, i, j); }),
      [&] { return estimate(gemm, tile); }, agree);
}

// No sums at all, unless every element is exact.
std::vector<double> scalar_certified(const Gemm& gemm, const Tile& tile) {
  bool exact = true;
  std::vector<double> sums = each(tile, [&](int64_t i, int64_t j) {
    exact = exact && is_exact(gemm, i, j);
    return exact ? exact_sum(gemm, i, j) : 0;
  });
  if (!exact) sums.clear();
  return sums;
}

std::string certified_fault(const Gemm& gemm, const Tile& tile) {
  return mismatch(
      scalar_certified(gemm, tile),
      [&] { return certified_sums(gemm, tile).value_or(std::vector<double>()); }, same);
}

Tile draw_tile(const Gemm& gemm) {
  const int64_t row = draw(0, std::min<int64_t>(gemm.m() - 1, 2));
  const int64_t column = draw(0, std::min<int64_t>(gemm.n() - 1, 2));
  return {row, column, gemm.m() - row, gemm.n() - column};
}

void draw_specials(Gemm& gemm) {
  if (is_integer(gemm.a.codes.dtype()) || draw(0, 3) < 3) return;
  for (Tensor* codes : {&gemm.a.codes, &gemm.b.codes}) {
    codes->set_value(draw(0, codes->size() - 1), draw_from({INFINITY, -INFINITY, NAN}));
  }
}

Gemm draw_any_gemm() {
  const int64_t m = draw(1, draw_from({3, 18}));
  Gemm gemm = testing::draw_gemm(m, draw(1, m > 3 ? 5 : 20));
  draw_specials(gemm);
  return gemm;
}

Schedule draw_schedule(const Gemm& gemm) {
  std::vector<Unit> units;
  for (const Arch& arch : all_archs()) {
    for (const Unit& unit : units_for(arch, gemm.a.codes.dtype(), gemm.b.codes.dtype())) {
      units.push_back(unit);
    }
  }
  return {.unit = draw_from(units),
          .run = draw_from({128, 0, 32, 96, 256}),
          .scaling = static_cast<Schedule::Scaling>(draw(0, 3)),
          .order = static_cast<Schedule::Order>(draw(0, 2)),
          .fused = draw_flag(),
          .slice = draw_from({0, 0, 32, 96, 256}),
          .reduction = static_cast<Schedule::Reduction>(draw(0, 2)),
          .partials = draw_from({Dtype::f32, Dtype::f32, Dtype::bf16, Dtype::f16}),
          .bias = static_cast<Schedule::Bias>(draw(0, 1))};
}

// Copies of an operand's one row, each with a few codes moved or cleared, and a scale of its own.
Operand vary(const Operand& operand, int64_t rows, Random& random) {
  const int64_t k = operand.codes.size();
  Operand varied{Tensor(operand.codes.dtype(), {rows, k}), {}, 1, operand.groups};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t at = 0; at < k; ++at) {
      varied.codes.set_code(i * k + at,
                            operand.codes.code(random.below(8) == 0 ? random.below(k) : at));
    }
    const auto factor = static_cast<float>(random.sign() * random.between(1, 2));
    for (const float scale : operand.scales) varied.scales.push_back(scale * factor);
  }
  return varied;
}

// Blockscale, with a bias. Scales are powers of two for few_bits, which makes every element exact.
Gemm blockscale(Dtype dtype, int64_t m, int64_t n, int64_t k, Fill fill) {
  Random random(m + n + k);
  const auto number = [&] {
    return static_cast<float>(fill == Fill::few_bits ? pow2(random.between(-2, 2))
                                                     : random.normal());
  };
  const auto operand = [&](int64_t rows, int64_t rows_per_scale) {
    Operand side{random_codes(random, dtype, rows, k, fill), {}, rows_per_scale, k / 128 + 1};
    side.scales.resize(ceil_div(rows, rows_per_scale) * side.groups);
    std::generate(side.scales.begin(), side.scales.end(), number);
    return side;
  };
  Gemm gemm{operand(m, 1), operand(n, 128), 128, std::vector<float>(n), {}};
  std::generate(gemm.bias.begin(), gemm.bias.end(), number);
  return gemm;
}

const Unit& wgmma() { return find_arch("sm_90").fp8_unit(); }

TEST(FastReplay, HasTheScalarBitsForEverySchedule) {
  for_all(600, [] {
    const Gemm gemm = draw_any_gemm();
    const Schedule schedule = draw_schedule(gemm);
    const std::string fault = replay_fault(gemm, schedule, draw_tile(gemm));
    return fault.empty() ? fault : fault + ", " + describe(gemm, schedule);
  });
}

TEST(FastReplay, TakesManySlicesInBands) {
  const Gemm gemm = blockscale(Dtype::e4m3fn, 70, 128, 130, Fill::bell);
  EXPECT_EQ(replay_fault(gemm, {.unit = wgmma(), .slice = 1}, {5, 0, 65, 128}), "");
}

TEST(FastReplay, WrapsOrSaturatesInt32) {
  const std::vector<double> row(140000, -128);
  const Gemm gemm = testing::dot_product(Dtype::int8, row, row);
  for (const bool saturates : {false, true}) {
    const Unit unit{"int8", IntegerStep{32, saturates}, Evidence::assumed};
    EXPECT_EQ(replay(gemm, {.unit = unit, .run = 0}, {0, 0, 1, 1})[0],
              saturates ? 0x1p31 : 140000 * 0x1p14 - 0x1p32);
  }
}

TEST(FastEstimate, HasTheScalarSumsAndNoSmallerLimits) {
  for_all(400, [] {
    const Gemm gemm = draw_any_gemm();
    return estimate_fault(gemm, draw_tile(gemm));
  });
}

#ifdef __x86_64__
// Rows meet themselves, which makes the largest sums that their norms allow.
TEST(FastEstimate, HasTheScalarBitsForE4m3) {
  const auto agree = [](const Estimate& x, const Estimate& y) {
    return same(x.sum, y.sum) && same(x.narrow, y.narrow) && same(x.wide, y.wide);
  };
  Random random(3);
  for (const Dtype dtype : {Dtype::e4m3fn, Dtype::e4m3fnuz}) {
    for (uint32_t peak = format_of(dtype).largest_code; peak > 4; peak -= 5) {
      Gemm gemm = blockscale(dtype, 24, 24, 127 + peak % 3, Fill::sparse);
      for (int64_t i = 0; i < gemm.a.codes.size(); ++i) {
        const int64_t row = i / gemm.k();
        gemm.a.codes.set_code(i, random.below(row + 1) == 0 ? peak : random.below(peak));
        gemm.b.codes.set_value(i, gemm.a.codes.value(i) * (row % 2 == 0 ? 1 : -1));
      }
      const Tile tile{0, 0, 24, 24};
      const auto model = [&](int64_t i, int64_t j) { return fp8check::estimate(gemm, i, j); };
      ASSERT_EQ(mismatch(
                    each(tile, model), [&] { return estimate(gemm, tile); }, agree),
                "")
          << peak;
    }
  }
}
#endif

TEST(FastCertifiedSums, AgreesWithIsExactNearItsLimits) {
  int exact = 0;
  for_all(1500, [&] {
    Gemm gemm = testing::draw_nearly_exact_gemm();
    Random random(testing::draw_seed());
    gemm.a = vary(gemm.a, draw(1, 4), random);
    gemm.b = vary(gemm.b, draw(1, 4), random);
    if (!gemm.bias.empty()) gemm.bias.resize(gemm.n(), 1);
    draw_specials(gemm);
    const Tile tile = draw_tile(gemm);
    exact += certified_sums(gemm, tile).has_value() ? 1 : 0;
    return certified_fault(gemm, tile);
  });
  EXPECT_GT(exact, 200);
  EXPECT_LT(exact, 1300);
}

TEST(FastCertifiedSums, AgreesWithIsExactOnAnyData) {
  for_all(300, [] {
    const Gemm gemm = draw_any_gemm();
    return certified_fault(gemm, draw_tile(gemm));
  });
}

TEST(FastCertifiedSums, RefusesATileForOneElement) {
  Gemm gemm = blockscale(Dtype::e4m3fn, 20, 130, 200, Fill::few_bits);
  const Tile tile{0, 0, 20, 130};
  ASSERT_TRUE(certified_sums(gemm, tile));
  // Only element (7,100) has a product at this k.
  for (int64_t i = 0; i < 20; ++i) gemm.a.codes.set_value(i * 200 + 150, i == 7 ? 0x1p-6 : 0);
  for (int64_t j = 0; j < 130; ++j) gemm.b.codes.set_value(j * 200 + 150, j == 100 ? 0x1p-6 : 0);
  EXPECT_FALSE(certified_sums(gemm, tile));
  EXPECT_TRUE(certified_sums(gemm, {0, 0, 20, 100}));
  EXPECT_TRUE(certified_sums(gemm, {8, 0, 12, 130}));
}

TEST(FastGemm, TakesThinTilesAndAnyK) {
  for (const int64_t k : {0, 1, 129}) {
    for (const Fill fill : {Fill::bell, Fill::few_bits}) {
      const Gemm gemm = blockscale(Dtype::e4m3fn, 130, 200, k, fill);
      for (const Tile& tile :
           {Tile{129, 199, 1, 1}, Tile{3, 72, 1, 128}, Tile{0, 5, 130, 1}, Tile{16, 100, 33, 70}}) {
        SCOPED_TRACE(fmt::format("{}x{}x{}", tile.rows, tile.columns, k));
        EXPECT_EQ(replay_fault(gemm, {.unit = wgmma()}, tile), "");
        EXPECT_EQ(estimate_fault(gemm, tile), "");
        EXPECT_EQ(certified_fault(gemm, tile), "");
      }
    }
  }
}

// Every result for the whole output, element by element.
std::vector<std::vector<double>> results_on(int threads, const Gemm& gemm) {
  limit_threads(threads);
  std::vector<std::vector<double>> results(gemm.m() * gemm.n());
  for_each_tile(gemm.m(), gemm.n(), [&](const Tile& tile) {
    const std::vector<float> replayed = replay(gemm, {.unit = wgmma()}, tile);
    const std::vector<Estimate> estimates = estimate(gemm, tile);
    const auto certified = certified_sums(gemm, tile);
    for (int64_t i = 0; i < tile.size(); ++i) {
      auto& to = results[(tile.row + i / tile.columns) * gemm.n() + tile.column + i % tile.columns];
      to.insert(to.end(), {replayed[i], estimates[i].sum, estimates[i].narrow});
      if (certified) to.push_back((*certified)[i]);
    }
  });
  limit_threads(0);
  return results;
}

TEST(FastGemm, VisitsEachElementOnceWithTheSameBitsOnAnyThreads) {
  for (const Fill fill : {Fill::finite_codes, Fill::few_bits}) {
    const Gemm gemm = blockscale(Dtype::e5m2, 270, 260, 140, fill);
    const auto results = results_on(1, gemm);
    for (int64_t i = 0; i < std::ssize(results); ++i) {
      ASSERT_EQ(results[i].size(), fill == Fill::few_bits ? 4 : 3);
      if (i % 37 != 0) continue;
      ASSERT_EQ(results[i][0], fp8check::replay(gemm, {.unit = wgmma()}, i / 260, i % 260));
    }
    EXPECT_TRUE(results_on(2, gemm) == results);
    EXPECT_TRUE(results_on(0, gemm) == results);
  }
}

}  // namespace
}  // namespace fp8check::fast::gemm_test
