// The tools that attention's probes share.
#include <numbers>

#include "core/random_data.h"
#include "fast/parallel.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

constexpr int64_t kMostProfiles = 16, kMostDigits = 5, kMostPasses = 8;
constexpr int kBase = 8;           // every FP8 format holds the digits
constexpr double kTopWeight = 64;  // of q, on the leading digit

// Whether both 16-bit formats would move a scale by most of what they can.
bool is_far_from_16_bits(double scale) {
  const double x = scale * pow2(-exponent_of(scale));
  return std::abs(x - round_to(Dtype::bf16, x)) > 0.25 * ulp_at(Dtype::bf16, x) &&
         std::abs(x - round_to(Dtype::f16, x)) > 0.35 * ulp_at(Dtype::f16, x);
}

// A mantissa that is far from 16 bits, and so is `product` over it, if that can be.
double full_mantissa(Random& random, std::optional<double> product = {}) {
  double x = 1;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    x = 1.0625 + 0.875 * random.uniform();
    if (is_far_from_16_bits(x) && is_far_from_16_bits(product ? *product / x : x)) break;
  }
  return x;
}

// The profiles that one head holds. If the rows cycle through them, an odd count brings each one to
// every query head of a group.
int64_t profiles_in(const AttentionInputBuilder& builder, int64_t digits) {
  const int64_t room = std::clamp<int64_t>(builder.d / digits, 1, kMostProfiles);
  return builder.rows() <= room ? builder.rows() : (room - 1) | 1;
}

}  // namespace

int64_t AttentionInputBuilder::most_visible() const {
  return contract.window == 0 ? keys : std::min(keys, 2 * contract.window);
}

int64_t AttentionInputBuilder::passes(int64_t count, int64_t each) const {
  return std::min(ceil_div(count, each * kv_heads), kMostPasses);
}

int64_t AttentionInputBuilder::profile_passes(int64_t count) const {
  return passes(count, profiles_in(*this, kMostDigits));
}

int64_t AttentionInputBuilder::row_at(const KvHead& head, int64_t row) const {
  const int64_t group = heads / kv_heads;
  const int64_t token = head.index / kv_heads * queries + row / group;
  return (token * heads + head.index % kv_heads * group + row % group) * d;
}

int64_t AttentionInputBuilder::slot(const KvHead& head, int64_t key) const {
  return (head.index / kv_heads * keys + key) * kv_heads + head.index % kv_heads;
}

KeyRange AttentionInputBuilder::visible(const KvHead& head, int64_t row) const {
  return visible_keys(contract, sequences[head.index / kv_heads], row / (heads / kv_heads));
}

void AttentionInputBuilder::set_q_column(const KvHead& head, int64_t column, double x) {
  for (int64_t row = 0; row < rows(); ++row) q.set_value(row_at(head, row) + column, x);
}

int64_t AttentionInputBuilder::scale_group(int64_t index, int64_t count) const {
  if (granularity == Granularity::tensor) return 0;
  if (granularity == Granularity::sequence) return index / count;
  return granularity == Granularity::head ? index : index * kv_heads / count;
}

void AttentionInputBuilder::for_each_head(Random random,
                                          const std::function<void(KvHead&)>& fill) const {
  fast::parallel_for(batch * kv_heads, [&](int64_t index) {
    const Sequence& sequence = sequences[index / kv_heads];
    KeyRange seen = visible_keys(contract, sequence, sequence.queries - 1);
    if (seen.size() == 0) seen = {0, keys};
    const int64_t back = std::min({sequence.queries - 1, kMostProfiles - 1, seen.size() / 4});
    const int64_t end = visible_keys(contract, sequence, sequence.queries - 1 - back).end;
    KvHead head{index, seen, {seen.begin, end > seen.begin ? end : seen.end}, random.fork(index)};
    fill(head);
  });
}

void AttentionInputBuilder::calibrate(double quantum, bool uneven, Random random) {
  double per_dot = contract.softmax_scale * std::numbers::log2e;
  if (contract.prescale == AttentionContract::Prescale::q) {
    const double binade = pow2(exponent_of(per_dot));
    per_dot = round_to(q.dtype(), per_dot / binade) * binade;
  }
  for (int64_t i = 0; i < batch * kv_heads; ++i) {
    const int64_t group = scale_group(i, kv_heads);
    Random own = random.fork(group);
    k_factors.push_back(uneven ? pow2(static_cast<int>(group % 3)) : 1);
    const double product = quantum / per_dot / k_factors.back();
    // A 16-bit q has no scale of its own.
    k_scales.push_back(
        static_cast<float>(is_fp8(q.dtype()) ? full_mantissa(own, product) / 4 : product));
    const double power = pow2(-own.between(1, 4));
    v_scales.push_back(static_cast<float>(full_mantissa(own) * power));
    for (int64_t h = i * heads / kv_heads; h < (i + 1) * heads / kv_heads; ++h) {
      const bool doubled = uneven && is_fp8(q.dtype()) && scale_group(h, heads) % 2 == 1;
      q_factors.push_back(doubled ? 2 : 1);
      const double rest = product / q_factors.back() / k_scales.back();
      q_scales.push_back(is_fp8(q.dtype()) ? static_cast<float>(rest) : 1);
    }
  }
}

double AttentionInputBuilder::q_factor(const KvHead& head, int64_t row) const {
  const int64_t group = heads / kv_heads;
  return q_factors[head.index * group + row % group];
}

void AttentionInputBuilder::set_logits(double quantum, int digits, Random random,
                                       const std::function<void(LogitProfile&)>& fill) {
  const int leading = 1 << 3 * (digits - 1);
  calibrate(quantum * leading / kTopWeight, true, random.fork(0));
  const int64_t kept = std::min<int64_t>(digits, d);
  const int64_t count = profiles_in(*this, digits);
  for_each_head(random.fork(1), [&](KvHead& head) {
    const std::vector<int64_t> columns = shuffled(d, head.random);
    LogitProfile profile{head, number_of(head) * count, {}};
    for (int64_t p = 0; p < count; ++p, ++profile.number) {
      profile.levels.assign(keys, 0);
      fill(profile);
      for (int digit = 0, place = leading; digit < kept; ++digit, place /= kBase) {
        const int64_t column = columns[p * kept + digit];
        const double sign = profile.random.sign();
        for (int64_t row = p; row < rows(); row += count) {
          q.set_value(row_at(head, row) + column,
                      sign * q_factor(head, row) * kTopWeight * place / leading);
        }
        for (int64_t key = 0; key < keys; ++key) {
          const int value = profile.levels[key] / place % kBase;
          if (value != 0) k.set_value(key_at(head, key) + column, sign * k_factor(head) * value);
        }
      }
    }
  });
}

void AttentionInputBuilder::read_out(Random random, const Choice& chosen) {
  for_each_head(random, [&](KvHead& head) {
    std::vector<double> values(value_d);
    for (double& value : values) {
      value = head.random.sign();
      value *= 1 + 15 * head.random.uniform();
    }
    int64_t count = 0;
    int64_t shift = 0;
    for (int64_t key = 0; key < keys; ++key) {
      if (!chosen(head, key)) continue;
      if (count % value_d == 0) shift = head.random.below(value_d);
      const int64_t column = (count++ + shift) % value_d;
      v.set_value(value_at(head, key) + column, values[column]);
    }
  });
}

int64_t AttentionInputBuilder::step_for(int64_t count, int64_t share) const {
  return ceil_div(count, share * value_d) | 1;
}

void AttentionInputBuilder::read_out_some(Random random, int64_t share, const Choice& also) {
  const int64_t step = step_for(most_visible(), share);
  read_out(random, [&](const KvHead& head, int64_t key) {
    return key % step == 0 || (also && also(head, key));
  });
}

void AttentionInputBuilder::fill_values(Random random) {
  std::array<std::byte, 8> codes{};
  for (int i = 0; i < 8; ++i) {
    codes[i] =
        static_cast<std::byte>(nearest_code(v.dtype(), (i < 4 ? 1 : -1) * (1 + i % 4 / 4.0)));
  }
  std::generate_n(v.data(), v.size(), [&] { return codes[random.below(8)]; });
}

}  // namespace fp8check
