#include "fast/attention.h"

#include <vector>

#include "fast/parallel.h"
#include "reference/fast/targets.h"

namespace fp8check::fast::attention_test {
namespace {

// Two blocks of rows, two tiles of keys, and a D that fills no panel.
constexpr int64_t kQueries = 100, kKeys = 290, kHeads = 2, kD = 40;

Attention random_attention(Dtype q_type, const AttentionContract& contract) {
  Random random(1);
  const auto codes = [&](Dtype dtype, int64_t rows, int64_t heads) {
    return random_codes(random, dtype, rows * heads, kD, Fill::bell)
        .view(dtype, {1, rows, heads, kD});
  };
  return {codes(q_type, kQueries, kHeads),
          {codes(Dtype::e4m3fn, kKeys, 1), Cache::Layout::nhd},
          {codes(Dtype::e4m3fn, kKeys, 1), Cache::Layout::nhd},
          {{kQueries - 1, 0, kKeys, {0}}},
          {0.1F, 0.2F},
          {0.03F},
          {3},
          contract};
}

// The exact value, both limits and the noise of each element.
std::vector<std::array<double, 4>> figures_of(const Attention& attention) {
  std::vector<std::array<double, 4>> all(attention.q.size());
  estimate(attention, [&](std::span<const EstimatedRow> rows) {
    for (const auto& [row, own] : rows) {
      for (int64_t d = 0; d < kD; ++d) {
        const AttentionEstimate& x = own.elements[d];
        all[row * kD + d] = {x.exact, x.low, x.high, x.noise};
      }
    }
  });
  return all;
}

void expect_scalar_figures(const Attention& attention) {
  const auto all = figures_of(attention);
  const Head head(attention, 0);
  const HeadFacts facts(head);
  for (int64_t row = head.rows() - 1; row >= 0; row -= 3) {
    const Query query = head.query(row);
    const RowEstimate model =
        fp8check::estimate(head, facts, query, {head, facts, query, head.dots(query)}, 0);
    for (int64_t d = 0; d < kD; ++d) {
      const AttentionEstimate& x = model.elements[d];
      const auto [exact, low, high, noise] = all[query.row * kD + d];
      const double width = x.high - x.low;
      ASSERT_NEAR(exact, x.exact, 1e-9 * width) << row << "," << d;
      ASSERT_NEAR(low, x.low - 5e-5 * width, 5.001e-5 * width) << row << "," << d;
      ASSERT_NEAR(high, x.high + 5e-5 * width, 5.001e-5 * width) << row << "," << d;
      ASSERT_NEAR(noise, x.noise, 1e-4 * x.noise) << row << "," << d;
    }
  }
}

TEST(FastAttention, HasTheScalarSumsAndNoSmallerLimits) {
  using Causal = AttentionContract::Causal;
  for (const Attention& attention :
       {random_attention(Dtype::e4m3fn, {.p_scale = 256}),
        random_attention(Dtype::e4m3fn, {.causal = Causal::bottom_right, .window = 70}),
        random_attention(Dtype::bf16, {.causal = Causal::bottom_right, .weights = Dtype::bf16})}) {
    on_every_target([&] { expect_scalar_figures(attention); });
  }
}

TEST(FastAttention, HasTheSameBitsOnAnyThreads) {
  const Attention attention = random_attention(Dtype::e4m3fn, {});
  limit_threads(1);
  const auto on_one = figures_of(attention);
  limit_threads(0);
  EXPECT_TRUE(figures_of(attention) == on_one);
}

}  // namespace
}  // namespace fp8check::fast::attention_test
