#include "fast/attention_replay.h"

#include <numeric>

#include "oracle/oracle.h"
#include "reference/fast/targets.h"
#include "units/arch.h"

namespace fp8check::fast::attention_replay_test {
namespace {

template <class Enum>
void draw_into(Enum& member, int choices, Random& random) {
  member = static_cast<Enum>(random.below(choices));
}

Attention random_attention(Random& random) {
  const int64_t queries = random.between(1, 9), keys = random.between(1, 150);
  const int64_t d = random.between(1, 40), value_d = random.between(1, 20);
  AttentionContract contract{
      .softmax_scale = 0.2, .window = random.below(2) * 50, .out = Dtype::f32};
  draw_into(contract.causal, 3, random);
  const int64_t kind = random.below(4);
  contract.weights = kind < 2 ? Dtype::e4m3fn : kind == 2 ? Dtype::bf16 : Dtype::f16;
  contract.p_scale = kind < 2 ? 448 : 1;
  if (kind == 3) contract.dequantize = Dtype::f16;
  const auto codes = [&](Dtype dtype, int64_t rows, int64_t heads, int64_t size) {
    return random_codes(random, dtype, rows * heads, size, Fill::bell)
        .view(dtype, {1, rows, heads, size});
  };
  return {codes(kind == 1 ? Dtype::bf16 : Dtype::e4m3fn, queries, 2, d),
          {codes(Dtype::e4m3fn, keys, 1, d), Cache::Layout::nhd},
          {codes(Dtype::e4m3fn, keys, 1, value_d), Cache::Layout::nhd},
          {{queries - random.below(2), 0, keys, {0}}},
          {0.1F, -0.2F},
          {0.3F},
          {3},
          contract};
}

AttentionSchedule random_schedule(const Attention& attention, Random& random) {
  const auto unit = [&](const std::array<Dtype, 2>& formats) {
    const std::vector<Unit> all =
        units_for(find_arch(random.below(3) == 0 ? "gfx1201" : "sm_90"), formats[0], formats[1]);
    return all[random.below(std::ssize(all))];
  };
  AttentionSchedule made{.logit_unit = unit(attention.logit_formats()),
                         .value_unit = unit(attention.value_formats()),
                         .tiling = {.tile = 16 * random.below(4), .splits = random.between(1, 4)},
                         .p_scale = attention.contract.p_scale,
                         .special_functions = &hopper_special_functions()};
  if (random.below(3) == 0) made.tiling.split_multiple = 16 * random.between(1, 3);
  made.tiling.interleaved = made.tiling.split_multiple > 0 && random.below(2) == 0;
  for (bool* flag :
       {&made.tiling.descending, &made.tiling.splits_window, &made.fused, &made.rescales_by_dots,
        &made.approximate_exp2, &made.lanes_keep_totals, &made.totals_casts}) {
    draw_into(*flag, 2, random);
  }
  draw_into(made.accumulation, 3, random);
  draw_into(made.scales, 2, random);
  draw_into(made.log2e, 4, random);
  draw_into(made.merge, 2, random);
  draw_into(made.division, 3, random);
  draw_into(made.v_scale, 3, random);
  made.p_scale_per_tile = is_fp8(attention.contract.weights) && random.below(3) == 0 &&
                          made.accumulation != AttentionSchedule::Accumulation::chained;
  made.lane_bits = {2, 1, 4, 3};
  made.lane_bits.resize(random.below(5));
  return made;
}

ReplayedRows::Outputs replay_rows(const Head& head, const AttentionSchedule& schedule) {
  std::vector<Query> queries;
  for (int64_t row = 0; row < head.rows(); ++row) queries.push_back(head.query(row));
  return ReplayedRows(head, queries, schedule.logit_unit).replay(schedule);
}

TEST(FastAttentionReplay, HasTheBitsOfTheScalarModel) {
  for (int seed = 0; seed < 60; ++seed) {
    Random random(seed);
    const Attention attention = random_attention(random);
    const AttentionSchedule schedule = random_schedule(attention, random);
    const Head head(attention, 0);
    ReplayedRows::Outputs model;
    for (int64_t row = 0; row < head.rows(); ++row)
      model.push_back(replay(head, schedule, head.query(row)));
    on_every_target([&] { ASSERT_EQ(replay_rows(head, schedule), model) << seed; });
  }
}

// Each weight's cast errs by half a step at most, in the numerator and in the denominator.
TEST(FastAttentionReplay, EveryScheduleIsNearExactArithmetic) {
  for (int seed = 100; seed < 160; ++seed) {
    Random random(seed);
    const Attention attention = random_attention(random);
    const Head head(attention, 0);
    AttentionSchedule schedule = random_schedule(attention, random);
    schedule.logit_unit = exact_stand_in();
    const ReplayedRows::Outputs outputs = replay_rows(head, schedule);
    const double largest_value = 3 * 8 * 3.5;
    const double limit = ulp_at(attention.contract.weights, 1) * largest_value / 2;
    const Query last = head.query(head.rows() - 1);
    const std::vector<double> exact = oracle::attention_row(attention, last.row, false);
    for (size_t d = 0; d < exact.size(); ++d)
      ASSERT_NEAR(outputs.back()[d], exact[d], limit) << seed;
  }
}

TEST(WeightCast, IsTheUsualCast) {
  Random random(1);
  for (const Dtype dtype : {Dtype::e4m3fn, Dtype::e4m3fnuz, Dtype::bf16, Dtype::f16}) {
    const WeightCast cast(dtype);
    for (int i = 0; i < 20000; ++i) {
      // Few bits, so that many are ties.
      const auto x = std::ldexp(static_cast<float>(random.below(1 << random.between(1, 13))),
                                random.between(-40, 3));
      ASSERT_EQ(cast(x),
                decode(dtype, encode(dtype, x, Rounding::nearest_even, Overflow::saturate)))
          << x;
    }
  }
}

}  // namespace
}  // namespace fp8check::fast::attention_replay_test
