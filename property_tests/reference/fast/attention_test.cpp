#include "fast/attention.h"

#include <vector>

#include "fast/attend.h"
#include "fast/parallel.h"
#include "oracle/oracle.h"
#include "reference/fast/targets.h"

namespace fp8check::fast::attention_test {
namespace {

// Two blocks of rows, two tiles of keys, and a D that fills no panel.
constexpr int64_t kQueries = 100, kKeys = 290, kHeads = 2, kD = 40;

Attention random_attention(Dtype q_type, const AttentionContract& contract, int64_t value_d = kD) {
  Random random(1);
  const auto codes = [&](Dtype dtype, int64_t rows, int64_t heads, int64_t d) {
    return random_codes(random, dtype, rows * heads, d, Fill::bell)
        .view(dtype, {1, rows, heads, d});
  };
  return {codes(q_type, kQueries, kHeads, kD),
          {codes(Dtype::e4m3fn, kKeys, 1, kD), Cache::Layout::nhd},
          {codes(Dtype::e4m3fn, kKeys, 1, value_d), Cache::Layout::nhd},
          {{kQueries - 1, 0, kKeys, {0}}},
          {0.1F, 0.2F},
          {0.03F},
          {3},
          contract};
}

// The exact value, both limits and the noise of each element.
std::vector<std::array<double, 4>> figures_of(const Attention& attention) {
  const int64_t size = attention.value_d();
  std::vector<std::array<double, 4>> all(kQueries * kHeads * size);
  estimate(attention, [&](std::span<const EstimatedRows> groups) {
    for (const auto& [rows, own] : groups) {
      for (int64_t d = 0; d < size; ++d) {
        const AttentionEstimate& x = own.elements[d];
        for (const int64_t row : rows) all[row * size + d] = {x.exact, x.low, x.high, x.noise};
      }
    }
  });
  return all;
}

void expect_scalar_figures(const Attention& attention) {
  const auto all = figures_of(attention);
  const int64_t size = attention.value_d();
  const Head head(attention, 0);
  const HeadFacts facts(head);
  for (int64_t row = head.rows() - 1; row >= 0; row -= 3) {
    const Query query = head.query(row);
    const RowEstimate model =
        fp8check::estimate(head, facts, query, {head, facts, query, head.dots(query)}, 0);
    for (int64_t d = 0; d < size; ++d) {
      const AttentionEstimate& x = model.elements[d];
      const auto [exact, low, high, noise] = all[query.row * size + d];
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

// The last key's value is NaN, which must not reach the rows that do not see it.
TEST(FastAttention, AttendsWithTheScalarBits) {
  using Causal = AttentionContract::Causal;
  for (const Dtype q : {Dtype::e4m3fn, Dtype::bf16}) {
    Attention attention = random_attention(q, {.causal = Causal::bottom_right, .window = 170}, 70);
    Random random(2);
    Tensor v = random_codes(random, Dtype::e5m2, kKeys, 70, Fill::finite_codes);
    v.set_value(v.size() - 1, NAN);
    attention.v = {v.view(v.dtype(), {1, kKeys, 1, 70}), Cache::Layout::nhd};
    const Head head(attention, 0);
    on_every_target([&] {
      Tensor out(Dtype::f64, {head.rows(), 70});
      attend_all(attention, std::nullopt, out);
      for (int64_t row = 0; row < head.rows(); ++row) {
        const Query query = head.query(row);
        int64_t i = query.row * 70;
        for (const double x : attend(head, query, head.dots(query))) {
          ASSERT_EQ(ulp_distance(Dtype::f64, out.code(i++), std::bit_cast<uint64_t>(x)), 0) << row;
        }
      }
    });
  }
}

// The two heads have different scales, and a mask gives each query other keys.
TEST(FastAttention, SharesAnEstimateOnlyAmongRowsThatAreAlike) {
  using Causal = AttentionContract::Causal;
  for (const Causal causal : {Causal::none, Causal::bottom_right}) {
    Attention attention = random_attention(Dtype::e4m3fn, {.causal = causal});
    for (int64_t i = 0; i < attention.q.size(); ++i)
      attention.q.set_code(i, attention.q.code(i % (5 * kD)));
    expect_scalar_figures(attention);
  }
}

// The reference gives the oracle's values, and the bound is centred on them and holds the
// reference.
void expect_oracle_values(const Attention& attention) {
  const auto all = figures_of(attention);
  const int64_t size = attention.value_d();
  const Head head(attention, 0);
  for (int64_t row = 0; row < head.rows(); row += 66) {
    const Query query = head.query(row);
    const std::vector<double> got = attend(head, query, head.dots(query));
    const std::vector<double> cast = oracle::attention_row(attention, query.row, true);
    const std::vector<double> uncast = oracle::attention_row(attention, query.row, false);
    ASSERT_EQ(std::ssize(got), size);
    ASSERT_EQ(std::ssize(cast), size);
    for (int64_t d = 0; d < size; ++d) {
      const auto [exact, low, high, noise] = all[query.row * size + d];
      ASSERT_NEAR(got[d], cast[d], 1e-9) << row << "," << d;
      ASSERT_NEAR(exact, uncast[d], 1e-9) << row << "," << d;
      ASSERT_TRUE(low <= got[d] && got[d] <= high && std::isfinite(high - low)) << row << "," << d;
    }
  }
}

TEST(FastAttention, TakesTheHeadSizeOfVFromV) {
  for (const int64_t value_d : {7, 24, 56}) {
    SCOPED_TRACE(value_d);
    for (const Attention& attention :
         {random_attention(Dtype::e4m3fn, {.p_scale = 256}, value_d),
          random_attention(Dtype::bf16, {.window = 70, .weights = Dtype::bf16}, value_d)}) {
      expect_oracle_values(attention);
      expect_scalar_figures(attention);
    }
  }
}

// As in multi-head latent attention.
TEST(FastAttention, TakesAVThatIsTheStartOfEachKey) {
  constexpr int64_t kValueD = 32;
  Random random(2);
  const Tensor keys = random_codes(random, Dtype::e4m3fn, kKeys, kD, Fill::bell)
                          .view(Dtype::e4m3fn, {1, kKeys, 1, kD});
  const Tensor values = keys.view(keys.dtype(), {1, kKeys, 1, kValueD}, 0, keys.strides());
  Attention shared = random_attention(Dtype::e4m3fn, {.p_scale = 256});
  shared.k = {keys, Cache::Layout::nhd};
  shared.v = {values, Cache::Layout::nhd};
  expect_oracle_values(shared);
  Attention copied = shared;
  copied.v = {values.contiguous(), Cache::Layout::nhd};
  EXPECT_TRUE(figures_of(shared) == figures_of(copied));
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
