// Probes of the precision of the sums over keys, and of the last steps to the output.
#include <algorithm>
#include <cmath>

#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

// A large sum of weights, first or last, beside small terms that 16 bits would lose.
void running_sum(AttentionInputBuilder& builder, Random random) {
  builder.set_logits(1, 3, random.fork(0), [&](LogitProfile& profile) {
    const int64_t plateau = std::clamp<int64_t>(profile.seen.size() / 4, 1, 256);
    const int64_t begin = profile.number % 2 == 0 ? profile.seen.begin : profile.seen.end - plateau;
    const int weak = profile.number / 2 % 2 == 0 ? -2 : -5;  // for bf16, and for f16
    for (int64_t key = 0; key < builder.keys; ++key) {
      profile.levels[key] = key >= begin && key < begin + plateau ? 0 : key % 64 == 0 ? weak : kOff;
    }
  });
  builder.read_out_some(random.fork(1));
}

// Equal weights. A column has one large value, first or last, and many just under its 14th bit. The
// first pass has few enough for a limit of one ULP. In the second, a run of 256 keys loses too
// much.
void run_precision(AttentionInputBuilder& builder, Random random) {
  constexpr int64_t kLeastTile = 16;
  const int64_t step = builder.pass == 0 ? kLeastTile : 1;
  const Dtype format = builder.v.dtype();
  const double large = std::min(pow2(exponent_of(largest(format))), 256.0);
  const double small = decode(format, nearest_code(format, large * 0x1p-13) - 1);
  builder.set_logits(1, 3, random.fork(0), [](LogitProfile&) {});
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    for (int64_t d = 0; d < builder.value_d; ++d) {
      const double sign = head.random.sign();
      for (int64_t key = d % step; key < builder.keys; key += step) {
        builder.v.set_value(builder.value_at(head, key) + d,
                            sign * (d % 4 < 2 ? small : small / 2));
      }
      const int64_t inset = head.random.below(std::min(head.seen.size(), kLeastTile));
      const int64_t key = d % 2 == 0 ? head.seen.begin + inset : head.seen.end - 1 - inset;
      builder.v.set_value(builder.value_at(head, key) + d, sign * large);
    }
  });
}

// Three values whose sum has 12 bits, which a narrow unit holds and a 16-bit format does not.
std::array<double, 3> draw_terms(Random& random) {
  const double large = 32 * random.between(4, 7);
  const int mantissa = random.between(4, 7);
  const double middle = mantissa * pow2(random.between(-3, 2));
  return {large, middle * random.sign(), random.between(1, 7) / 16.0};
}

// Terms whose sum, times `factor`, lies `offset` of itself from a tie of the output's rounding.
std::array<double, 3> terms_near_a_tie(Dtype out, double factor, double offset, Random& random) {
  std::array<double, 3> best{};
  double least = INFINITY;
  for (int attempt = 0; attempt < 128; ++attempt) {
    const std::array<double, 3> terms = draw_terms(random);
    const double x = (terms[0] + terms[1] + terms[2]) * factor * (1 - offset);
    const double steps = x / ulp_at(out, x);
    const double miss = std::abs(steps - std::floor(steps) - 0.5);
    if (miss >= least) continue;
    least = miss;
    best = terms;
  }
  return best;
}

// Every logit is zero, and a column has three neighbouring values at one end. In half the columns
// the other end takes the largest away. The others lie just to either side of a tie of the output.
void flat(AttentionInputBuilder& builder, Random random) {
  builder.calibrate(1, false, random.fork(0));
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    const KeyRange keys = head.shared;
    const auto count = static_cast<double>(head.seen.size());
    const double factor = builder.v_scales[head.index] / count;
    const double margin = 0x1p-12 + count * 0x1p-22;  // a little over what is legal
    for (int64_t d = 0; d < builder.value_d; ++d) {
      const bool cancels = d % 4 < 2 && keys.size() > 3;
      std::array<double, 3> terms =
          cancels ? draw_terms(head.random)
                  : terms_near_a_tie(builder.contract.out, factor, margin * head.random.sign(),
                                     head.random);
      if (cancels) terms[1] = 0;
      const double sign = head.random.sign();
      const auto set = [&](bool from_end, int64_t inset, double value) {
        const int64_t key = from_end ? keys.end - 1 - inset : keys.begin + inset;
        if (inset < keys.size()) builder.v.set_value(builder.value_at(head, key) + d, sign * value);
      };
      for (const int64_t i : {0, 1, 2}) set(d % 2 == 1, i, terms[(3 - i) % 3]);
      if (cancels) set(d % 2 == 0, 0, -terms[0]);
    }
  });
}

// Two strong neighbours. If they are equal, a sum of values needs over 8 bits. Otherwise the
// sum of weights needs 9. Either way, even weights that are divided by their sum stay near exact.
void pair(AttentionInputBuilder& builder, Random random) {
  builder.set_logits(1, 2, random.fork(0), [&](LogitProfile& profile) {
    std::ranges::fill(profile.levels, -50);
    profile.levels[std::min(profile.seen.begin + 1, builder.keys - 1)] =
        profile.number % 2 == 0 ? 0 : -8;
    profile.levels[profile.seen.begin] = 0;
  });
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    for (int64_t d = 0; d < builder.value_d; ++d) {
      for (int64_t i = 0; i < std::min<int64_t>(head.seen.size(), 2); ++i) {
        const double size = i == 0 ? 64 : pow2(head.random.between(-3, 1));
        builder.v.set_value(builder.value_at(head, head.seen.begin + i) + d,
                            size * (1 + head.random.uniform()));
      }
    }
  });
}

}  // namespace

AttentionProbes sum_probes(const AttentionInputBuilder& outline) {
  return {{"running-sum", running_sum, outline.profile_passes(4)},
          {"run-precision", run_precision, outline.most_visible() > kPromotion ? 2 : 1},
          {"flat", flat},
          {"pair", pair, outline.profile_passes(2)}};
}

}  // namespace fp8check
