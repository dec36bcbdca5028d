// Probes of the logits, the maximum, the weights and their rescaling.
#include <algorithm>
#include <cmath>

#include "core/random_data.h"
#include "numerics/exp2.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

// How many powers of two below the maximum a weight stays normal.
int normal_depth(const AttentionContract& contract) {
  return exponent_of(contract.p_scale) - format_of(contract.weights).min_exponent();
}

// How many more it stays exact.
int subnormal_depth(const AttentionContract& contract) {
  const double p_scale = round_to(contract.weights, contract.p_scale);
  return format_of(contract.weights).fraction_bits -
         (exponent_of(p_scale) - lowest_bit_of(p_scale));
}

// Whole differences on a large common logit, of either sign. It has a fraction, and the keys lie on
// both sides of 256, so that even f16 rounds them apart.
void offset(AttentionInputBuilder& builder, Random random) {
  builder.set_logits(0.125, 4, random.fork(0), [&](LogitProfile& profile) {
    const int sign = profile.number % 2 == 0 ? 1 : -1;
    for (int& level : profile.levels) level = sign * (8 * profile.random.between(253, 258) + 3);
  });
  builder.read_out_some(random.fork(1));
}

void set_ordinary_logits(AttentionInputBuilder& builder, Random random) {
  builder.set_logits(1, 1, random.fork(0), [](LogitProfile& profile) {
    for (int& level : profile.levels) level = profile.random.between(0, 3);
  });
  builder.read_out_some(random.fork(1));
}

bool has_f16_outputs(const AttentionContract& contract) {
  return contract.out == Dtype::f16 || contract.partials == Dtype::f16;
}

// Logits of ordinary size from scales near 2^30 and 2^-30, and a v_scale near 2^40 or -2^-40, as
// far as the contract's formats have room. Those of q and k stay positive, since a right kernel
// may take its maximum before it scales.
void scale_range(AttentionInputBuilder& builder, Random random) {
  set_ordinary_logits(builder, random);
  const int variant = builder.pass % 2 == 0 ? 1 : -1;
  const int apart = is_fp8(builder.q.dtype()) ? 30 * variant : 0;
  const int size = has_f16_outputs(builder.contract) ? 0 : 40 * variant;
  for (float& scale : builder.q_scales) scale = std::ldexp(scale, apart);
  for (float& scale : builder.k_scales) scale = std::ldexp(scale, -apart);
  for (float& scale : builder.v_scales) scale = std::ldexp(variant > 0 ? scale : -scale, size);
}

// The powers of two that multiply ordinary scales.
struct ScaleShifts {
  int q, k, v;
};

// A 16-bit q has no scale, so its values are shifted instead. If the product of the scales of q and
// k is huge, q is zero, since no other logit would have a limit.
void extreme_scales(const ScaleShifts& shifts, AttentionInputBuilder& builder, Random random) {
  set_ordinary_logits(builder, random);
  Tensor& q = builder.q;
  if (shifts.q + shifts.k > 0) std::fill_n(q.data(), q.size() * size_of(q.dtype()), std::byte{0});
  if (is_fp8(q.dtype())) {
    for (float& scale : builder.q_scales) scale = std::ldexp(scale, shifts.q);
  } else if (shifts.q != 0) {
    for (int64_t i = 0; i < q.size(); ++i) q.set_value(i, std::ldexp(q.value(i), shifts.q));
  }
  for (float& scale : builder.k_scales) scale = std::ldexp(scale, shifts.k);
  for (float& scale : builder.v_scales) scale = std::ldexp(scale, shifts.v);
}

// One-hot weights, with q.k near -2^17 and natural logits under -10^5: below the finite numbers
// that stand in for minus infinity. Some rows lie as far above zero, and some at it.
void deep(AttentionInputBuilder& builder, Random random) {
  constexpr double kLarge = 128;
  const int64_t columns = std::min<int64_t>(builder.d - 1, 8);
  builder.calibrate(10.0 / static_cast<double>(columns), false, random.fork(0));
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    for (int64_t row = 0; row < builder.rows(); ++row) {
      const double sign = row == builder.rows() - 1 ? 1 : std::array{1, 0, 1, 1, -1}[row % 5];
      for (int64_t d = 0; d <= columns; ++d) {
        builder.q.set_value(builder.row_at(head, row) + d, d == columns ? kLarge : sign * kLarge);
      }
    }
    for (int64_t key = 0; key < builder.keys; ++key) {
      const int64_t at = builder.key_at(head, key);
      for (int64_t d = 0; d < columns; ++d) builder.k.set_value(at + d, -kLarge);
      if (key != head.seen.begin) builder.k.set_value(at + columns, -0.5);
    }
  });
  builder.fill_values(random.fork(2));
}

// Logits that climb steeply towards an edge of the mask and on past it, so that each row is one-hot
// on the key at its edge, and the hidden keys are far higher.
void stairs(AttentionInputBuilder& builder, Random random) {
  constexpr int64_t kSteps = 63;
  builder.set_logits(32, 2, random.fork(0), [&](LogitProfile& profile) {
    const bool up = builder.contract.window == 0 || profile.number % 2 == 0;
    for (int64_t key = 0; key < builder.keys; ++key) {
      const int64_t level =
          up ? key - (profile.shared.end - kSteps * 3 / 4) : profile.seen.begin + 1 - key;
      profile.levels[key] = static_cast<int>(std::clamp<int64_t>(level, 0, kSteps));
    }
  });
  builder.fill_values(random.fork(1));
}

// One higher key in the middle, which is late in either order of tiles. Some rows climb to it.
void late_peak(AttentionInputBuilder& builder, Random random) {
  constexpr std::array<int, 8> kHeights{3, 200, 1, 4, 2, 6, 40, 3};
  const auto peak = [&](const KvHead& head) {
    const int64_t half = head.seen.size() / 2;
    return head.seen.begin + half / 2 + random.fork(head.index).below(half);
  };
  builder.set_logits(1, 3, random.fork(~0U), [&](LogitProfile& profile) {
    const int height = kHeights[profile.number % kHeights.size()];
    for (int64_t key = 0; key < builder.keys && profile.number % 3 == 2 && height <= 6; ++key) {
      const int64_t steps = std::abs(key - peak(profile)) * 2 * height / profile.seen.size();
      profile.levels[key] = std::max(height - 1 - static_cast<int>(steps), 0);
    }
    profile.levels[peak(profile)] = height;
  });
  builder.read_out_some(random.fork(~1U), 4,
                        [&](const KvHead& head, int64_t key) { return key == peak(head); });
}

// One higher key at either end, which is late even where there are only two tiles. It is just too
// high for a stale maximum, or as high as leaves the other weights, and so the rescaling, exact.
void end_peak(AttentionInputBuilder& builder, Random random) {
  const AttentionContract& contract = builder.contract;
  const int clipping = exponent_of(largest(contract.weights) / contract.p_scale) + 1;
  const int exact = std::min(normal_depth(contract) + subnormal_depth(contract), 20);
  builder.set_logits(1, 3, random.fork(0), [&](LogitProfile& profile) {
    profile.levels[profile.number % 2 == 0 ? profile.shared.end - 1 : profile.shared.begin] =
        profile.number / 2 % 2 == 0 ? clipping : exact;
  });
  builder.read_out_some(random.fork(1), 1, [&](const KvHead& head, int64_t key) {
    return key == head.shared.begin || key == head.shared.end - 1;
  });
}

// One strong key, and all others as faint as the weights' format can hold exactly.
void faint(AttentionInputBuilder& builder, Random random) {
  const auto strong = [](const KvHead& head, int64_t number) {
    return head.seen.begin + number % 3 * (head.seen.size() - 1) / 2;
  };
  builder.set_logits(1, 3, random.fork(0), [&](LogitProfile& profile) {
    const Dtype weights = builder.contract.weights;
    int depth = is_fp8(weights) ? normal_depth(builder.contract) : 10;
    // So far down, an error in a constant is many times its own size.
    if (weights == Dtype::bf16 && builder.contract.out != Dtype::f16 && profile.number % 2 == 1)
      depth = 90;
    const int subnormals = is_fp8(weights) ? subnormal_depth(builder.contract) : 0;
    for (int& level : profile.levels)
      level = -depth - profile.random.between(0, std::max(subnormals, 1));
    profile.levels[strong(profile, profile.number)] = 0;
  });
  builder.read_out_some(random.fork(1), 8, [&](const KvHead& head, int64_t key) {
    return key == strong(head, 1) || key == strong(head, 2);
  });
}

// Every row has its maximum at both ends, so whole tiles between them hold only low weights.
void trough(AttentionInputBuilder& builder, Random random) {
  const int deepest = std::min(normal_depth(builder.contract) - 1, 13);
  builder.set_logits(1, 2, random.fork(0), [&](LogitProfile& profile) {
    for (int& level : profile.levels) level = -deepest + profile.random.between(-1, 0);
    profile.levels[profile.seen.begin] = profile.levels[profile.shared.end - 1] = 0;
  });
  builder.read_out_some(random.fork(1));
}

// Every eighth key, where it has a neighbour on each side. All other keys hold the maximum, so
// that every legal tile casts this key's weight against the same reference.
bool is_between(const KvHead& head, int64_t key) {
  return key % 8 == 3 && key != head.seen.begin && key != head.seen.end - 1;
}

bool is_read_out(const AttentionInputBuilder& builder, const KvHead& head, int64_t key) {
  return is_between(head, key) && key / 8 % builder.step_for(builder.most_visible() / 8, 1) == 0;
}

int64_t weights_in_a_row(const AttentionInputBuilder& builder) {
  const int64_t between = (builder.most_visible() + 3) / 8;
  return ceil_div(between, builder.step_for(builder.most_visible() / 8, 1));
}

void read_out_between(AttentionInputBuilder& builder, Random random) {
  builder.read_out(
      random, [&](const KvHead& head, int64_t key) { return is_read_out(builder, head, key); });
}

// Weights on either side of a tie of their cast, for logits from `deepest` to `highest`. If `fine`,
// they are nearer to it, and some are beside a value instead. Otherwise they go through the ties in
// order.
void weights_beside_ties(AttentionInputBuilder& builder, bool fine, double deepest, double highest,
                         Random random) {
  const double quantum = (fine ? 0x1p-11 : 0x1p-9) * (1 - random.uniform() / 8);
  std::vector<int> edges;  // the level just above each
  for (const Rounding rounding : {Rounding::nearest_even, Rounding::toward_zero}) {
    if (!fine && rounding == Rounding::toward_zero) break;
    const auto code = [&](int level) {
      const double scaled = two_to(level * quantum) * builder.contract.p_scale;
      return encode(builder.contract.weights, scaled, rounding, Overflow::saturate);
    };
    for (int level = static_cast<int>(deepest / quantum); level * quantum < highest; ++level) {
      if (code(level) != code(level - 1)) edges.push_back(level);
    }
  }
  builder.set_logits(quantum, 5, random.fork(0), [&](LogitProfile& profile) {
    int64_t side = profile.number * weights_in_a_row(builder);
    for (int64_t key = 0; key < builder.keys; ++key) {
      if (!is_between(profile, key)) continue;
      if (fine || !is_read_out(builder, profile, key)) {
        profile.levels[key] = one_of(profile.random, edges);
        profile.levels[key] += profile.random.between(-2, 1);
      } else {
        profile.levels[key] = edges[side / 2 % edges.size()] + (side % 2 == 0 ? -2 : 1);
        ++side;
      }
    }
  });
  read_out_between(builder, random.fork(1));
}

// The first pass covers two binades. The others take every tie, down to the one above zero.
void weights(AttentionInputBuilder& builder, Random random) {
  if (builder.pass == 0) return weights_beside_ties(builder, true, -6, -4, random);
  weights_beside_ties(builder, false, -normal_depth(builder.contract) - 5, -0.01, random);
}

// An error in the logits' scale looks like another p_scale at any one depth. So these weights are
// beside the ties just under the maximum, and then of every size.
void weights_for_p_scale(AttentionInputBuilder& builder, Random random) {
  if (builder.pass == 0) return weights_beside_ties(builder, true, -1, -0.01, random);
  const double quantum = 0x1p-9 * (1 - random.uniform() / 8);
  const auto deepest = static_cast<int>((normal_depth(builder.contract) + 3) / quantum);
  builder.set_logits(quantum, 5, random.fork(0), [&](LogitProfile& profile) {
    for (int64_t key = 0; key < builder.keys; ++key) {
      if (is_between(profile, key)) profile.levels[key] = -profile.random.between(1, deepest);
    }
  });
  read_out_between(builder, random.fork(1));
}

// Some keys' q.k is two large products that cancel, with small ones between them. A narrow unit
// drops those and gives a weight of 1; any other gives 7/8.
void unit(AttentionInputBuilder& builder, Random random) {
  constexpr double kLarge = 128, kSmall = 1.5, kLog2Of8Over7 = 0.19264507794239589;
  const int64_t last = std::min(builder.d, kPromotion) - 1;
  builder.calibrate(kLog2Of8Over7 / (kSmall * static_cast<double>(last - 1)), false,
                    random.fork(0));
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    for (int64_t d = 0; d <= last; ++d) {
      builder.set_q_column(head, d, d % last == 0 ? kLarge : 1);
      const double k = d == 0 ? kLarge : d == last ? -kLarge : -kSmall;
      for (int64_t key = 0; key < builder.keys; ++key) {
        if (is_between(head, key)) builder.k.set_value(builder.key_at(head, key) + d, k);
      }
    }
  });
  read_out_between(builder, random.fork(2));
}

// A small step from key to key, under which bf16 is far from the rescaling of each common tile.
double step_far_from_bf16(Random random) {
  std::pair<double, double> best{-1, 0};  // the least of those distances, and the step
  for (int attempt = 0; attempt < 128; ++attempt) {
    const double step = 0x1p-10 * (0.8 + random.uniform() / 2);
    double least = 1;
    for (const int tile : {32, 64, 128}) {
      const double factor = two_to(-step * tile);
      least = std::min(least, std::abs(factor - round_to(Dtype::bf16, factor)));
    }
    best = std::max(best, {least, step});
  }
  return best.second;
}

// Too few for each query head to meet every profile in one case, so each pass takes one instead.
bool has_few_queries(const AttentionInputBuilder& builder) { return builder.queries < 16; }

// Logits that climb a little with each key, towards either end: over all keys, or by that step,
// and `kDivisor` times less steeply. Every tile moves the maximum, by no whole power of two, so
// errors in rescaling add up. Each output element shows one weight.
template <int kDivisor>
void ramp(AttentionInputBuilder& builder, Random random) {
  constexpr int64_t kLevels = 4095;
  builder.set_logits(
      step_far_from_bf16(random.fork(2)), 4, random.fork(0), [&](LogitProfile& profile) {
        const int64_t variant = has_few_queries(builder) ? builder.pass : profile.number;
        const int64_t size = profile.seen.size();
        for (int64_t key = profile.seen.begin; key < profile.seen.end; ++key) {
          const int64_t to_top =
              variant % 2 == 0 ? profile.seen.end - 1 - key : key - profile.seen.begin;
          const int64_t drop =
              variant / 2 % 2 == 0 ? to_top * kLevels / size : std::min(to_top, kLevels / 2);
          profile.levels[key] = static_cast<int>(kLevels - drop / kDivisor);
        }
      });
  builder.read_out_some(random.fork(1), 1);
}

// Two strong keys, first and last, whose values cancel. The lesser weight is just past the first
// tie of bf16 above a half: a cast to FP8 lowers it, but a rescaling factor in bf16 raises it.
void rescale(AttentionInputBuilder& builder, Random random) {
  constexpr double kLog2OfRatio = 0.99418;  // 2 / (1 + 0.5174 * 2^-7)
  builder.set_logits(kLog2OfRatio, 2, random.fork(0), [&](LogitProfile& profile) {
    std::ranges::fill(profile.levels, -50);
    profile.levels[profile.shared.begin] = profile.number % 2 == 0 ? -1 : 0;
    profile.levels[profile.shared.end - 1] = profile.number % 2 == 0 ? 0 : -1;
  });
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    for (int64_t d = 0; d < builder.value_d; ++d) {
      const double sign = head.random.sign();
      const double value = sign * head.random.between(4, 7);
      builder.v.set_value(builder.value_at(head, head.shared.begin) + d, value);
      builder.v.set_value(builder.value_at(head, head.shared.end - 1) + d,
                          value * (d % 2 == 0 ? -2 : -0.5));
    }
  });
}

}  // namespace

// The shifts are as large as leaves every product a normal f32, in any order of scaling. v_scale
// may also be divided by p_scale and by the sum of the weights, and multiply a stale maximum's
// sums.
AttentionProbes extreme_scale_probes(const AttentionInputBuilder& outline) {
  constexpr int kLogits = 100, kValues = 90;
  const AttentionContract& contract = outline.contract;
  AttentionProbes probes;
  if (contract.dequantize == Dtype::f16) return probes;
  const bool has_room = contract.softmax_scale >= 0x1p-10 && contract.softmax_scale <= 0x1p6;
  for (const int sign : {-1, 1}) {
    const int far = sign * kLogits;
    const auto add = [&](bool fits, ScaleShifts shifts) {
      if (fits) probes.push_back({"extreme-scales", std::bind_front(extreme_scales, shifts)});
    };
    add(has_room && outline.q_dtype != Dtype::f16, {far, -far, 0});
    add(has_room && is_fp8(outline.q_dtype), {far, 0, 0});
    add(has_room, {0, far, 0});
    add(!has_f16_outputs(contract), {0, 0, sign * kValues});
  }
  return probes;
}

AttentionProbes softmax_probes(const AttentionInputBuilder& outline) {
  const AttentionContract& contract = outline.contract;
  const int64_t visible = outline.most_visible();
  AttentionProbes probes{{"offset", offset, outline.profile_passes(2)},
                         {"late-peak", late_peak, outline.profile_passes(4)},
                         {"end-peak", end_peak, outline.profile_passes(4)},
                         {"faint", faint, outline.profile_passes(3)}};
  if (contract.dequantize != Dtype::f16) probes.push_back({"scale-range", scale_range, 2});
  if (outline.d > 1 && contract.scores == Dtype::f32) probes.push_back({"deep", deep});
  if (contract.causal != AttentionContract::Causal::none || contract.window > 0) {
    probes.push_back({"stairs", stairs, outline.profile_passes(contract.window > 0 ? 2 : 1)});
  }
  if (visible < 16) return probes;
  const int64_t sides = 2 * 8 * (normal_depth(contract) + 1);  // of all the ties of an FP8 cast
  const int64_t coarse = outline.profile_passes(ceil_div(sides, weights_in_a_row(outline)));
  probes.push_back({"weights", weights, is_fp8(contract.weights) ? 1 + coarse : 1});
  if (contract.any_p_scale) probes.push_back({"lift", weights_for_p_scale, 2});
  const bool fp8_logits = is_fp8(outline.q_dtype) && contract.dequantize == Dtype::f32;
  if (fp8_logits && outline.d >= 32) probes.push_back({"unit", unit});
  if (visible > 16) {
    probes.push_back({"trough", trough});
    const auto passes = [&](int64_t variants) {
      return has_few_queries(outline) ? variants : outline.profile_passes(variants);
    };
    probes.push_back({"ramp", ramp<1>, passes(4)});
    if (visible > 256) probes.push_back({"ramp", ramp<10>, passes(2)});
    probes.push_back({"rescale", rescale, outline.profile_passes(2)});
  }
  return probes;
}

}  // namespace fp8check
