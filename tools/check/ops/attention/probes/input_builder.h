// The tensors of an attention case while a probe fills them in, and the tools that probes share.
#pragma once

#include <functional>

#include "attention/attention.h"
#include "numerics/random.h"

namespace fp8check {

// What one scale covers. For K and V, `head` is the same as `kv_head`.
enum class Granularity : uint8_t { tensor, sequence, kv_head, head };

// One KV head of one sequence, as a probe sees it.
struct KvHead {
  int64_t index;    // in [B, Hkv]
  KeyRange seen;    // by the sequence's last query
  KeyRange shared;  // by its last few queries
  Random random;
};

struct AttentionInputBuilder {
  AttentionContract contract;
  Granularity granularity;
  int64_t batch, queries, keys, heads, kv_heads, d;
  int64_t pass = 0;  // which of its kind this case is
  std::vector<Sequence> sequences{};
  Tensor q{}, k{}, v{};                                   // [B, S, heads, D], which start as zeros
  std::vector<float> q_scales{}, k_scales{}, v_scales{};  // [B, heads]

  // The rows that use one KV head, in the order of Head::query().
  [[nodiscard]] int64_t rows() const { return queries * (heads / kv_heads); }
  [[nodiscard]] int64_t most_visible() const;

  // A head's turn among those of its sequence, counted on through the passes.
  [[nodiscard]] int64_t turn(const KvHead& head) const { return pass * kv_heads + head.index; }
  // The passes in which a sequence gets through `count` things, if a head takes `each`. At most 8.
  [[nodiscard]] int64_t passes(int64_t count, int64_t each) const;
  // The same for `count` profiles of set_logits().
  [[nodiscard]] int64_t profile_passes(int64_t count) const;

  // Where a row of q starts, and a key of k or v.
  [[nodiscard]] int64_t row_at(const KvHead& head, int64_t row) const;
  [[nodiscard]] int64_t key_at(const KvHead& head, int64_t key) const;
  [[nodiscard]] KeyRange visible(const KvHead& head, int64_t row) const;

  // Heads that share a scale get the same number, from their position in [B, `count` heads].
  [[nodiscard]] int64_t scale_group(int64_t index, int64_t count) const;

  // Calls fill(head) for each, from several threads.
  void for_each_head(Random random, const std::function<void(KvHead&)>& fill) const;

  // Picks scales with full mantissas, under which a q.k of 1 is a logit of `quantum`, in powers of
  // two. With `uneven`, the scales' products differ, and codes must be multiplied by the factors.
  void calibrate(double quantum, bool uneven, Random random);
  [[nodiscard]] double q_factor(const KvHead& head, int64_t row) const;
  [[nodiscard]] double k_factor(const KvHead& head) const { return k_factors[head.index]; }
  std::vector<double> q_factors{}, k_factors{};

  // Gives each row the logits of a profile: a whole number of quanta for each key, under
  // 8^digits. `profile` fills one in; its number counts on through heads and passes.
  using Profile = std::function<void(KvHead& head, int64_t number, std::span<int> levels)>;
  void set_logits(double quantum, int digits, Random random, const Profile& profile);

  // Gives each chosen key one non-zero value, in the columns by turns, so that the output shows
  // the weights themselves. All of a column's values are the same.
  using Choice = std::function<bool(const KvHead&, int64_t key)>;
  void read_out(Random random, const Choice& chosen);
  // The same for evenly spaced keys, `share` to a column.
  void read_out_some(Random random, int64_t share = 8);
  // An odd step between keys, so that a column gets `share` of `count`.
  [[nodiscard]] int64_t step_for(int64_t count, int64_t share) const;

  // Gives every element of V a value of either sign, from 1 to 1.75.
  void fill_values(Random random);
};

}  // namespace fp8check
