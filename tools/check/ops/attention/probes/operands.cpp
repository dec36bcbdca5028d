// Probes in which every position and every code of Q, K and V decides some output.
#include <algorithm>
#include <cmath>

#include "core/random_data.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

// The most keys that add up in one output element. One of 32 is four bf16 ULPs or more.
constexpr int64_t kShare = 32;

// Every element of this many consecutive keys is tested. No common tile is longer.
constexpr int64_t kTile = 128;

constexpr int64_t kCodes = 256;

std::vector<uint32_t> finite_codes(Dtype dtype) {
  std::vector<uint32_t> codes;
  for (uint32_t code = 0; code < kCodes; ++code) {
    if (std::isfinite(decode(dtype, code))) codes.push_back(code);
  }
  return codes;
}

int64_t census_passes(const AttentionInputBuilder& builder) {
  return ceil_div(builder.most_visible(), kShare * builder.value_d);
}

// Reads out this pass's share of the keys, at the logits that `level` gives. The others are off.
void count_keys(AttentionInputBuilder& builder, Random random,
                const std::function<int(LogitProfile&)>& level) {
  const int64_t passes = census_passes(builder);
  const auto counted = [&](const KvHead& head, int64_t key) {
    return key % passes == builder.pass % passes || head.seen.size() < passes;
  };
  builder.set_logits(1, 3, random.fork(0), [&](LogitProfile& profile) {
    for (int64_t key = 0; key < builder.keys; ++key) {
      profile.levels[key] = level(profile) + (counted(profile, key) ? 0 : kOff);
    }
  });
  builder.read_out(random.fork(1), counted);
}

// Equal weights, and every key counted in the output. Half the rows lie far below zero, where an
// unmasked key of zeros would outweigh them all.
void census(AttentionInputBuilder& builder, Random random) {
  count_keys(builder, random, [](LogitProfile& x) { return x.number % 2 == 0 ? -24 : 5; });
}

// Each row counts its own half of the keys, so a key or a value that stands in for another shows.
void subsets(AttentionInputBuilder& builder, Random random) {
  count_keys(builder, random, [](LogitProfile& x) { return x.random.between(0, 1) * kOff; });
}

// The last rows of a head that look up different keys.
int64_t distinct_lookups(const AttentionInputBuilder& builder) {
  return std::min<int64_t>({builder.rows(), builder.most_visible(), 4});
}

// Each query is a copy of one key, and its output is that key's value. Those take every code.
void lookup(AttentionInputBuilder& builder, Random random) {
  builder.calibrate(128.0 / static_cast<double>(builder.d), true, random.fork(0));
  const std::vector<uint32_t> codes = finite_codes(builder.v.dtype());
  const int64_t distinct = distinct_lookups(builder);
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    const std::array<uint32_t, 2> signs{nearest_code(builder.k.dtype(), builder.k_factor(head)),
                                        nearest_code(builder.k.dtype(), -builder.k_factor(head))};
    for (int64_t key = 0; key < builder.keys; ++key) {
      std::byte* k = builder.k.data() + builder.key_at(head, key);
      std::byte* v = builder.v.data() + builder.value_at(head, key);
      for (int64_t d = 0; d < std::max(builder.d, builder.value_d); ++d) {
        if (d < builder.d) k[d] = static_cast<std::byte>(signs[head.random.below(2)]);
        if (d < builder.value_d) v[d] = static_cast<std::byte>(one_of(head.random, codes));
      }
    }
    std::vector<int64_t> taken;
    for (int64_t back = 0; back < builder.rows(); ++back) {
      const int64_t row = builder.rows() - 1 - back;
      const KeyRange keys = builder.visible(head, row);
      const int64_t size = std::max<int64_t>(keys.size(), 1);
      const int64_t number = builder.number_of(head) * distinct + back;
      const int64_t choice = back < distinct ? number % 4 : head.random.below(4);
      int64_t key = keys.begin + (choice == 0   ? size - 1
                                  : choice == 1 ? 0
                                                : head.random.below(size));
      if (back < distinct) {
        for (int64_t i = 0; i < distinct && std::ranges::count(taken, key) > 0; ++i) {
          key = keys.begin + (key - keys.begin + 1) % size;
        }
        taken.push_back(key);
        const std::vector<int64_t> columns = shuffled(builder.value_d, head.random);
        for (int64_t d = 0; d < builder.value_d; ++d) {
          builder.v.set_code(builder.value_at(head, key) + columns[d],
                             codes[(number * builder.value_d + d) % codes.size()]);
        }
      }
      for (int64_t d = 0; d < builder.d; ++d) {
        const double x = builder.k.value(builder.key_at(head, key) + d);
        builder.q.set_value(builder.row_at(head, row) + d,
                            std::copysign(builder.q_factor(head, row), x));
      }
    }
  });
}

// No element of q or of the keys that are read out is zero, and each q.k cancels. So any one wrong
// product at least doubles or halves a weight.
void dense_qk(AttentionInputBuilder& builder, Random random) {
  const int64_t count = std::max(4 * builder.value_d, kTile);
  const auto chosen = [&](const KvHead& head, int64_t key) {
    return head.index % 2 == 0 ? key < head.seen.end && key >= head.seen.end - count
                               : key >= head.seen.begin && key < head.seen.begin + count;
  };
  builder.calibrate(1, false, random.fork(0));
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    std::vector<double> signs(builder.d);
    for (double& sign : signs) sign = head.random.sign();
    for (int64_t row = 0; row < builder.rows(); ++row) {
      const double sign = head.random.sign();
      for (int64_t d = 0; d < builder.d; ++d)
        builder.q.set_value(builder.row_at(head, row) + d, sign * signs[d]);
    }
    for (int64_t key = 0; key < builder.keys; ++key) {
      if (!chosen(head, key)) continue;
      double product = 0;
      int64_t placed = 0;
      for (const int64_t d : shuffled(builder.d, head.random)) {
        product = placed++ % 2 == 0 ? head.random.between(1, 2) : -product;
        builder.k.set_value(builder.key_at(head, key) + d, product * signs[d]);
      }
    }
  });
  builder.read_out(random.fork(2), chosen);
}

int64_t stretches(const AttentionInputBuilder& builder) {
  return std::min(builder.rows(), builder.d);
}

// No element of V is zero, and each row gives equal weights to its own stretch of keys. The last
// row has the last keys, or in every other head some that are a whole number of tiles before them.
void dense_v(AttentionInputBuilder& builder, Random random) {
  const int64_t count = stretches(builder);
  builder.calibrate(1, false, random.fork(0));
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    const int64_t size = head.seen.size();
    for (int64_t d = 0; d < count; ++d) {
      for (int64_t row = builder.rows() - 1 - d; row >= 0; row -= count) {
        builder.q.set_value(builder.row_at(head, row) + d, -kOff);
      }
      int64_t back = (builder.pass * count + d) % ceil_div(size, kShare) * kShare;
      if (head.index % 2 == 1) back += kTile * head.random.below((size - back) / kTile);
      for (int64_t i = back; i < std::min(back + kShare, size); ++i) {
        builder.k.set_value(builder.key_at(head, head.seen.end - 1 - i) + d, 1);
      }
    }
  });
  builder.fill_values(random.fork(2));
}

// Each code of q or of k has a column, where a power of two on the other side makes it its integer
// mantissa. A few more columns take that away again, so a misread code doubles or halves a weight.
class CodeProbe {
 public:
  CodeProbe(const AttentionInputBuilder& outline, Dtype tested, Dtype other, bool of_q)
      : of_q_(of_q),
        bits_(format_of(tested).fraction_bits),
        digits_(bits_ / 2 + 1),
        // A smaller 16-bit q needs keys whose scaled values would overflow f16.
        least_(is_fp8(tested)                              ? format_of(tested).min_exponent()
               : outline.contract.dequantize == Dtype::f16 ? 0
                                                           : -6),
        top_power_(exponent_of(largest(other))),
        span_(top_power_ - format_of(other).min_exponent() + 1),
        columns_(std::min(outline.d - digits_, outline.most_visible())) {
    Random random(0);
    std::vector<double> all;
    if (is_fp8(tested)) {
      for (const uint32_t code : finite_codes(tested)) all.push_back(decode(tested, code));
    }
    while (all.size() < kCodes / 2) {
      const double mantissa = round_to(tested, 1 + random.uniform() * 0.99);
      const double sign = random.sign();
      all.push_back(sign * mantissa * pow2(least_ + random.between(0, 12)));
    }
    for (const int64_t i : shuffled(std::ssize(all), random)) {
      const size_t window = binade(all[i]) / span_;
      windows_.resize(std::max(windows_.size(), window + 1));
      windows_[window].push_back(all[i]);
    }
  }

  void add_to(AttentionProbes& probes, const AttentionInputBuilder& outline) const {
    for (size_t i = 0; i < windows_.size() && columns_ > 0 && outline.most_visible() > 1; ++i) {
      probes.push_back(
          {of_q_ ? "codes-q" : "codes-k",
           [*this, i](AttentionInputBuilder& builder, Random random) { fill(builder, i, random); },
           outline.passes(std::ssize(windows_[i]), columns_)});
    }
  }

 private:
  [[nodiscard]] int binade(double x) const { return std::max(exponent_of(x) - least_, 0); }

  void fill(AttentionInputBuilder& builder, size_t window, Random random) const {
    const int unit = least_ + static_cast<int>(window) * span_ + top_power_ - bits_;
    const auto chosen = [&](const KvHead& head, int64_t key) {
      return key < head.seen.end && key >= head.seen.end - 2 * columns_;
    };
    builder.calibrate(pow2(-unit), false, random.fork(0));
    builder.for_each_head(random.fork(1), [&](KvHead& head) {
      const std::vector<int64_t> places = shuffled(builder.d, head.random);
      for (int i = 0; i < digits_; ++i) {
        builder.set_q_column(head, places[columns_ + i], pow2(unit / 2 + 2 * i));
      }
      for (int64_t column = 0; column < columns_; ++column) {
        const std::vector<double>& values = windows_[window];
        const double x = values[(builder.number_of(head) * columns_ + column) % values.size()];
        const double power = head.random.sign() * pow2(top_power_ - binade(x) % span_);
        const auto mantissa = static_cast<int>(x * power * pow2(-unit));
        builder.set_q_column(head, places[column], of_q_ ? x : power);
        for (int64_t key = head.seen.end - 1 - column; key >= 0 && chosen(head, key);
             key -= columns_) {
          const int64_t at = builder.key_at(head, key);
          builder.k.set_value(at + places[column], of_q_ ? power : x);
          for (int i = 0; i < digits_; ++i) {
            const int digit = mantissa / (1 << 2 * i) % 4;
            builder.k.set_value(at + places[columns_ + i], -digit * pow2(unit - unit / 2));
          }
        }
      }
    });
    builder.read_out(random.fork(2), chosen);
  }

  bool of_q_;
  int bits_, digits_;  // the second in base 4
  int least_, top_power_, span_;
  int64_t columns_;
  std::vector<std::vector<double>> windows_;  // values whose binades the other side can undo
};

// Each code of V that is no number, in a key that every row sees, if there is one. Q and K get no
// NaN, because a right kernel's test for an empty row may turn it into zeros.
void non_finite(AttentionInputBuilder& builder, Random random) {
  builder.calibrate(1, false, random.fork(0));
  builder.read_out_some(random.fork(1));
  builder.for_each_head(random.fork(2), [&](KvHead& head) {
    if (builder.visible(head, 0).end <= head.seen.begin) return;
    const std::vector<int64_t> columns = shuffled(builder.value_d, head.random);
    int64_t count = 0;
    for (uint32_t code = 0; code < kCodes && count < builder.value_d / 2; ++code) {
      if (std::isfinite(decode(builder.v.dtype(), code))) continue;
      builder.v.set_code(builder.value_at(head, head.seen.begin) + columns[count++], code);
    }
  });
}

}  // namespace

AttentionProbes operand_probes(const AttentionInputBuilder& outline, bool ragged, bool nan) {
  const int64_t tile = std::min(outline.most_visible(), kTile);
  AttentionProbes probes{
      {"census", census, census_passes(outline), Lengths::whole},
      {"subsets", subsets, census_passes(outline), Lengths::whole},
      {"lookup", lookup, outline.passes(kCodes, outline.value_d * distinct_lookups(outline))},
      {"dense-qk", dense_qk},
      {"dense-v", dense_v, ceil_div(tile, kShare * stretches(outline))}};
  const Dtype q = outline.q_dtype, k = outline.k_dtype;
  CodeProbe(outline, q, k, true).add_to(probes, outline);
  CodeProbe(outline, k, is_fp8(q) ? q : k, false).add_to(probes, outline);
  if (ragged) probes.push_back({"lengths", census, kAwkwardLengths, Lengths::awkward});
  if (nan) probes.push_back({"non-finite", non_finite});
  return probes;
}

}  // namespace fp8check
