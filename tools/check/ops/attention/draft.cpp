#include "ops/attention/draft.h"

#include <numbers>
#include <numeric>

#include "fast/parallel.h"
#include "format_traits.h"

namespace fp8check {
namespace {

constexpr int64_t kMostProfiles = 16;
constexpr int kBase = 8;           // every FP8 format holds the digits
constexpr double kTopWeight = 64;  // of q, on the leading digit

}  // namespace

std::vector<int64_t> shuffled(int64_t count, Random& random) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

int64_t Draft::most_visible() const {
  return contract.window == 0 ? keys : std::min(keys, 2 * contract.window);
}

int64_t Draft::row_at(const DraftHead& head, int64_t row) const {
  const int64_t group = heads / kv_heads;
  const int64_t token = head.index / kv_heads * queries + row / group;
  return (token * heads + head.index % kv_heads * group + row % group) * d;
}

int64_t Draft::key_at(const DraftHead& head, int64_t key) const {
  return ((head.index / kv_heads * keys + key) * kv_heads + head.index % kv_heads) * d;
}

KeyRange Draft::visible(const DraftHead& head, int64_t row) const {
  return visible_keys(contract, sequences[head.index / kv_heads], row / (heads / kv_heads));
}

int64_t Draft::scale_group(int64_t index, int64_t count) const {
  if (granularity == Granularity::tensor) return 0;
  if (granularity == Granularity::sequence) return index / count;
  return granularity == Granularity::head ? index : index * kv_heads / count;
}

void Draft::for_each_head(Random random, const std::function<void(DraftHead&)>& fill) const {
  fast::parallel_for(batch * kv_heads, [&](int64_t index) {
    const Sequence& sequence = sequences[index / kv_heads];
    DraftHead head{index, visible_keys(contract, sequence, sequence.queries - 1),
                   random.fork(index)};
    if (head.seen.size() == 0) head.seen = {0, keys};
    fill(head);
  });
}

void Draft::calibrate(double quantum, bool uneven, Random random) {
  double per_dot = contract.softmax_scale * std::numbers::log2e;
  if (contract.prescale == AttentionContract::Prescale::q) {
    const double binade = pow2(exponent_of(per_dot));
    per_dot = round_to(q.dtype(), per_dot / binade) * binade;
  }
  const auto full_mantissa = [](Random& own) { return 1.0625 + 0.875 * own.uniform(); };
  for (int64_t i = 0; i < batch * kv_heads; ++i) {
    const int64_t group = scale_group(i, kv_heads);
    Random own = random.fork(group);
    k_factors.push_back(uneven ? pow2(static_cast<int>(group % 3)) : 1);
    const double product = quantum / per_dot / k_factors.back();
    // A 16-bit q has no scale of its own.
    k_scales.push_back(static_cast<float>(is_fp8(q.dtype()) ? full_mantissa(own) / 4 : product));
    v_scales.push_back(static_cast<float>(full_mantissa(own) * pow2(-own.between(1, 4))));
    for (int64_t h = i * heads / kv_heads; h < (i + 1) * heads / kv_heads; ++h) {
      const bool doubled = uneven && is_fp8(q.dtype()) && scale_group(h, heads) % 2 == 1;
      q_factors.push_back(doubled ? 2 : 1);
      const double rest = product / q_factors.back() / k_scales.back();
      q_scales.push_back(is_fp8(q.dtype()) ? static_cast<float>(rest) : 1);
    }
  }
}

double Draft::q_factor(const DraftHead& head, int64_t row) const {
  const int64_t group = heads / kv_heads;
  return q_factors[head.index * group + row % group];
}

void Draft::set_logits(double quantum, int digits, Random random, const Profile& profile) {
  const int leading = 1 << 3 * (digits - 1);
  calibrate(quantum * leading / kTopWeight, true, random.fork(0));
  const int64_t kept = std::min<int64_t>(digits, d);
  const int64_t count = std::min({d / kept, rows(), kMostProfiles});
  for_each_head(random.fork(1), [&](DraftHead& head) {
    const std::vector<int64_t> columns = shuffled(d, head.random);
    std::vector<int> levels(keys);
    for (int64_t p = 0; p < count; ++p) {
      std::ranges::fill(levels, 0);
      profile(head, head.index * count + p, levels);
      for (int digit = 0, place = leading; digit < kept; ++digit, place /= kBase) {
        const int64_t column = columns[p * kept + digit];
        const double sign = head.random.sign();
        for (int64_t row = p; row < rows(); row += count) {
          q.set_value(row_at(head, row) + column,
                      sign * q_factor(head, row) * kTopWeight * place / leading);
        }
        for (int64_t key = 0; key < keys; ++key) {
          const int value = levels[key] / place % kBase;
          if (value != 0) k.set_value(key_at(head, key) + column, sign * k_factor(head) * value);
        }
      }
    }
  });
}

void Draft::read_out(Random random, const std::function<bool(const DraftHead&, int64_t)>& chosen) {
  for_each_head(random, [&](DraftHead& head) {
    std::vector<double> values(d);
    for (double& value : values) {
      value = head.random.sign();
      value *= 1 + 15 * head.random.uniform();
    }
    int64_t count = 0;
    int64_t turn = 0;
    for (int64_t key = 0; key < keys; ++key) {
      if (!chosen(head, key)) continue;
      if (count % d == 0) turn = head.random.below(d);
      const int64_t column = (count++ + turn) % d;
      v.set_value(key_at(head, key) + column, values[column]);
    }
  });
}

}  // namespace fp8check
