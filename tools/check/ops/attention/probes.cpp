#include "ops/attention/probes.h"

#include <cmath>

#include "exp2.h"
#include "format_traits.h"
#include "gemm.h"

namespace fp8check {
namespace {

constexpr int kOff = -64;  // a logit whose weight is as good as none

// The most keys that add up in one output element. One of 32 is four bf16 ULPs or more.
constexpr int64_t kCensusShare = 32;
constexpr int64_t kUsualShare = 8;

// An odd step between the keys that are read out, so that a column gets `share` of `count`.
int64_t step_for(const Draft& draft, int64_t count, int64_t share) {
  return ceil_div(count, share * draft.d) | 1;
}

void read_out_some(Draft& draft, Random random) {
  const int64_t step = step_for(draft, draft.most_visible(), kUsualShare);
  draft.read_out(random, [&](const DraftHead&, int64_t key) { return key % step == 0; });
}

// How many powers of two below the maximum a weight stays normal.
int normal_depth(const AttentionContract& contract) {
  return exponent_of(contract.lift) - format_of(contract.weights).min_exponent();
}

// Equal weights, and every key counted in the output. Half the rows lie far below zero, where an
// unmasked key of zeros would outweigh them all.
void census(Draft& draft, int64_t pass, int64_t passes, Random random) {
  draft.set_logits(1, 3, random.fork(0), [&](DraftHead&, int64_t number, std::span<int> levels) {
    for (int64_t key = 0; key < draft.keys; ++key) {
      levels[key] = (number % 2 == 0 ? -24 : 5) + (key % passes == pass ? 0 : kOff);
    }
  });
  draft.read_out(random.fork(1),
                 [&](const DraftHead&, int64_t key) { return key % passes == pass; });
}

// Each query is a copy of one key, and its output is that key's value. Values take every code.
void lookup(Draft& draft, Random random) {
  draft.calibrate(128.0 / static_cast<double>(draft.d), true, random.fork(0));
  std::vector<uint32_t> codes;
  for (uint32_t code = 0; code < 256; ++code) {
    if (std::isfinite(decode(draft.v.dtype(), code))) codes.push_back(code);
  }
  draft.for_each_head(random.fork(1), [&](DraftHead& head) {
    const std::array<uint32_t, 2> signs{nearest_code(draft.k.dtype(), draft.k_factor(head)),
                                        nearest_code(draft.k.dtype(), -draft.k_factor(head))};
    for (int64_t key = 0; key < draft.keys; ++key) {
      for (int64_t i = draft.key_at(head, key), end = i + draft.d; i < end; ++i) {
        draft.k.set_code(i, signs[head.random.below(2)]);
        draft.v.set_code(i, codes[head.random.below(std::ssize(codes))]);
      }
    }
    for (int64_t row = 0; row < draft.rows(); ++row) {
      const KeyRange keys = draft.visible(head, row);
      const std::array<int64_t, 4> choices{0, keys.size() - 1, head.random.below(keys.size()),
                                           head.random.below(keys.size())};
      const int64_t key = keys.begin + std::max<int64_t>(choices[head.random.below(4)], 0);
      for (int64_t d = 0; d < draft.d; ++d) {
        const double x = draft.k.value(draft.key_at(head, key) + d);
        draft.q.set_value(draft.row_at(head, row) + d, std::copysign(draft.q_factor(head, row), x));
      }
    }
  });
}

// Each key meets a dense q in one column, and the logit is the mantissa of a code of q or of k. A
// column has its own binade, which a power of two on the other side undoes.
void codes(Draft& draft, bool of_q, Random random) {
  const Dtype tested = (of_q ? draft.q : draft.k).dtype();
  const Dtype other = (of_q || !is_fp8(draft.q.dtype()) ? draft.k : draft.q).dtype();
  const int top_power = exponent_of(largest(other));
  const int least_power = format_of(other).min_exponent();
  const bool fp8 = is_fp8(tested);
  const int bits = std::min(format_of(tested).fraction_bits, 7);
  const int least = fp8 ? format_of(tested).min_exponent() : -6;
  const int all = fp8 ? exponent_of(largest(tested)) - least + 1 : 13;
  const int binades = std::min(all, top_power - least_power + 1);
  const int first = least + random.between(0, all - binades);
  draft.calibrate(pow2(bits - first - top_power), false, random.fork(0));

  draft.for_each_head(random.fork(1), [&](DraftHead& head) {
    // Column 0 is fixed, and makes up for the leading bit that the subnormal columns lack.
    const int64_t turn = head.random.below(binades + 1);
    const auto binade = [&](int64_t d) {
      return d == 0 ? 0 : static_cast<int>((d + turn) % (binades + 1));
    };
    const auto subnormal = [&](int64_t d) { return binade(d) == binades && fp8 && first == least; };
    const auto element = [&](int64_t d, bool is_tested) {
      const double sign = d / (binades + 1) % 2 == 0 ? 1 : -1;
      const int up = binade(d) % binades;
      if (!is_tested) return sign * pow2(top_power - up);
      const int low_bits = d == 0 ? 0 : head.random.between(0, std::min(1 << bits, 8) - 1);
      const int mantissa = (subnormal(d) ? 0 : 1 << bits) + low_bits;
      return sign * std::min(mantissa * pow2(first + up - bits), largest(tested));
    };
    for (int64_t row = 0; row < draft.rows(); ++row) {
      for (int64_t d = 0; d < draft.d; ++d)
        draft.q.set_value(draft.row_at(head, row) + d, element(d, of_q));
    }
    for (int64_t key = 0; key < draft.keys; ++key) {
      const int64_t d = head.random.below(draft.d);
      draft.k.set_value(draft.key_at(head, key) + d, element(d, !of_q));
      if (subnormal(d)) draft.k.set_value(draft.key_at(head, key), element(0, !of_q));
    }
  });
  read_out_some(draft, random.fork(2));
}

// Whole differences on a large common logit, of either sign. It has a fraction, and the keys lie on
// both sides of 256, so that even f16 rounds them apart.
void offset(Draft& draft, Random random) {
  draft.set_logits(0.125, 4, random.fork(0),
                   [&](DraftHead& head, int64_t number, std::span<int> levels) {
                     const int sign = number % 2 == 0 ? 1 : -1;
                     for (int& level : levels)
                       level = sign * (8 * head.random.between(253, 258) + 3);
                   });
  read_out_some(draft, random.fork(1));
}

// One higher key in the middle, which is late in either order of tiles. Some rows climb to it.
void late_peak(Draft& draft, Random random) {
  constexpr std::array<int, 8> kHeights{3, 40, 1, 4, 2, 6, 200, 3};
  const auto peak = [&](const DraftHead& head) {
    const int64_t half = head.seen.size() / 2;
    return head.seen.begin + half / 2 + random.fork(head.index).below(half);
  };
  draft.set_logits(
      1, 3, random.fork(~0U), [&](DraftHead& head, int64_t number, std::span<int> levels) {
        const int height = kHeights[number % kHeights.size()];
        for (int64_t key = 0; key < draft.keys && number % 3 == 2 && height <= 6; ++key) {
          const int64_t steps = std::abs(key - peak(head)) * 2 * height / head.seen.size();
          levels[key] = std::max(height - 1 - static_cast<int>(steps), 0);
        }
        levels[peak(head)] = height;
      });
  const int64_t step = step_for(draft, draft.most_visible(), kUsualShare / 2);
  draft.read_out(random.fork(~1U), [&](const DraftHead& head, int64_t key) {
    return key % step == 0 || key == peak(head);
  });
}

// One strong key, and all others as faint as the weights' format can hold exactly.
void faint(Draft& draft, Random random) {
  draft.set_logits(
      1, 3, random.fork(0), [&](DraftHead& head, int64_t number, std::span<int> levels) {
        const Dtype weights = draft.contract.weights;
        int depth = is_fp8(weights) ? normal_depth(draft.contract) : 10;
        // So far down, an error in a constant is many times its own size.
        if (weights == Dtype::bf16 && draft.contract.out != Dtype::f16 && number % 2 == 1)
          depth = 90;
        for (int& level : levels) level = -depth - head.random.between(0, 1);
        levels[head.seen.begin + number % 3 * (head.seen.size() - 1) / 2] = 0;
      });
  read_out_some(draft, random.fork(1));
}

// A large sum of weights, first or last, beside small terms that 16 bits would lose.
void running_sum(Draft& draft, Random random) {
  draft.set_logits(
      1, 3, random.fork(0), [&](DraftHead& head, int64_t number, std::span<int> levels) {
        const int64_t plateau = std::clamp<int64_t>(head.seen.size() / 4, 1, 256);
        const int64_t begin = number % 2 == 0 ? head.seen.begin : head.seen.end - plateau;
        for (int64_t key = 0; key < draft.keys; ++key) {
          levels[key] = key >= begin && key < begin + plateau ? 0 : key % 64 == 0 ? -2 : kOff;
        }
      });
  read_out_some(draft, random.fork(1));
}

// Equal weights. A column has one large value, first or last, and many just under its 14th bit.
void run_precision(Draft& draft, Random random) {
  constexpr int64_t kStep = 16;
  draft.set_logits(1, 3, random.fork(0), [](DraftHead&, int64_t, std::span<int>) {});
  draft.for_each_head(random.fork(1), [&](DraftHead& head) {
    for (int64_t d = 0; d < draft.d; ++d) {
      const double sign = head.random.sign();
      for (int64_t key = d % kStep; key < draft.keys; key += kStep) {
        draft.v.set_value(draft.key_at(head, key) + d, sign * 0x1.Cp-7);
      }
      const int64_t inset = head.random.below(std::min(head.seen.size(), kStep));
      const int64_t key = d % 2 == 0 ? head.seen.begin + inset : head.seen.end - 1 - inset;
      draft.v.set_value(draft.key_at(head, key) + d, sign * 128);
    }
  });
}

// Every eighth key, where it has a neighbour on each side. All other keys hold the maximum, so
// that every legal tile casts this key's weight against the same reference.
bool is_between(const DraftHead& head, int64_t key) {
  return key % 8 == 3 && key != head.seen.begin && key != head.seen.end - 1;
}

void read_out_between(Draft& draft, Random random) {
  const int64_t step = step_for(draft, draft.most_visible() / 8, 1);
  draft.read_out(random, [&](const DraftHead& head, int64_t key) {
    return is_between(head, key) && key / 8 % step == 0;
  });
}

// Weights on either side of a tie of their cast, or of one of its values.
void weights(Draft& draft, Random random) {
  const double quantum = 0x1p-11 * (1 - random.uniform() / 8);
  std::vector<int> edges;  // the level just above each
  for (const Rounding rounding : {Rounding::nearest_even, Rounding::toward_zero}) {
    const auto code = [&](int level) {
      const double lifted = two_to(level * quantum) * draft.contract.lift;
      return encode(draft.contract.weights, lifted, rounding, Overflow::saturate);
    };
    for (int level = static_cast<int>(-6 / quantum); level * quantum < -4; ++level) {
      if (code(level) != code(level - 1)) edges.push_back(level);
    }
  }
  draft.set_logits(quantum, 5, random.fork(0),
                   [&](DraftHead& head, int64_t, std::span<int> levels) {
                     for (int64_t key = 0; key < draft.keys; ++key) {
                       if (!is_between(head, key)) continue;
                       levels[key] = edges[head.random.below(std::ssize(edges))];
                       levels[key] += head.random.between(-2, 1);
                     }
                   });
  read_out_between(draft, random.fork(1));
}

// Some keys' q.k is two large products that cancel, with small ones between them. A narrow unit
// drops those and gives a weight of 1; any other gives 7/8.
void unit(Draft& draft, Random random) {
  constexpr double kLarge = 128, kSmall = 1.5, kLog2Of8Over7 = 0.19264507794239589;
  const int64_t last = std::min(draft.d, kPromotion) - 1;
  draft.calibrate(kLog2Of8Over7 / (kSmall * static_cast<double>(last - 1)), false, random.fork(0));
  draft.for_each_head(random.fork(1), [&](DraftHead& head) {
    for (int64_t d = 0; d <= last; ++d) {
      for (int64_t row = 0; row < draft.rows(); ++row) {
        draft.q.set_value(draft.row_at(head, row) + d, d % last == 0 ? kLarge : 1);
      }
      const double k = d == 0 ? kLarge : d == last ? -kLarge : -kSmall;
      for (int64_t key = 0; key < draft.keys; ++key) {
        if (is_between(head, key)) draft.k.set_value(draft.key_at(head, key) + d, k);
      }
    }
  });
  read_out_between(draft, random.fork(2));
}

// Logits that climb a little with each key, towards either end. Every tile moves the maximum, by
// no whole power of two, so errors in rescaling add up. Each output element shows one weight.
void ramp(Draft& draft, Random random) {
  constexpr int64_t kLevels = 4095;
  const double quantum = 0x1p-10 * (1 - random.uniform() / 8);
  draft.set_logits(
      quantum, 4, random.fork(0), [&](DraftHead& head, int64_t number, std::span<int> levels) {
        const int64_t top = kLevels >> (number / 2 % 2);
        for (int64_t key = head.seen.begin; key < head.seen.end; ++key) {
          const int64_t steps = number % 2 == 0 ? key - head.seen.begin : head.seen.end - 1 - key;
          levels[key] = static_cast<int>(steps * top / head.seen.size());
        }
      });
  const int64_t step = step_for(draft, draft.most_visible(), 1);
  draft.read_out(random.fork(1), [&](const DraftHead&, int64_t key) { return key % step == 0; });
}

}  // namespace

std::vector<AttentionProbe> attention_probes(const Draft& outline, bool fp8_logits) {
  std::vector<AttentionProbe> probes;
  const int64_t passes = ceil_div(outline.most_visible(), kCensusShare * outline.d);
  for (int64_t pass = 0; pass < passes; ++pass) {
    probes.push_back(
        {"census", [=](Draft& draft, Random random) { census(draft, pass, passes, random); }});
  }
  probes.insert(probes.end(),
                {{"lookup", lookup},
                 {"offset", offset},
                 {"codes-q", [](Draft& draft, Random random) { codes(draft, true, random); }},
                 {"codes-k", [](Draft& draft, Random random) { codes(draft, false, random); }},
                 {"late-peak", late_peak},
                 {"faint", faint},
                 {"running-sum", running_sum},
                 {"run-precision", run_precision}});
  if (outline.most_visible() >= 16) probes.push_back({"weights", weights});
  if (outline.most_visible() >= 16 && fp8_logits && outline.d >= 32)
    probes.push_back({"unit", unit});
  if (outline.most_visible() > 16) probes.push_back({"ramp", ramp});
  return probes;
}

}  // namespace fp8check
