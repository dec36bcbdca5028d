// The tensors of an attention case while a probe fills them in, and the probes: inputs on which the
// bound is tight. docs/attention.md says what each one shows.
#pragma once

#include "gemm/gemm.h"
#include "ops/attention/operation.h"

namespace fp8check {

// One KV head of one sequence, as a probe sees it.
struct KvHead {
  int64_t index;    // in [B, Hkv]
  KeyRange seen;    // by the sequence's last query
  KeyRange shared;  // by its last few queries
  Random random;
};

// The logits of some of a head's rows: a whole number of quanta for each key.
struct LogitProfile : KvHead {
  int64_t number;  // counts on through heads and passes
  std::vector<int> levels;
};

struct AttentionInputBuilder {
  AttentionContract contract;
  Dtype q_dtype, k_dtype;
  int64_t batch, queries, keys, heads, kv_heads, d;
  Range query_lengths{}, key_lengths{};  // that one sequence may have
  int64_t value_d = d;
  Granularity granularity{};
  int64_t pass = 0;  // which of its kind this case is
  std::vector<Sequence> sequences{};
  Tensor q{}, k{}, v{};                                   // [B, S, heads, D], which start as zeros
  std::vector<float> q_scales{}, k_scales{}, v_scales{};  // [B, heads]

  // The rows that use one KV head, in the order of Head::query().
  [[nodiscard]] int64_t rows() const { return queries * (heads / kv_heads); }
  [[nodiscard]] int64_t most_visible() const;

  // A head's number, which counts on through the passes.
  [[nodiscard]] int64_t number_of(const KvHead& head) const { return pass * kv_heads + head.index; }
  // The passes in which a sequence gets through `count` things, if a head takes `each`. At most 8.
  [[nodiscard]] int64_t passes(int64_t count, int64_t each) const;
  // The same for `count` profiles of set_logits().
  [[nodiscard]] int64_t profile_passes(int64_t count) const;

  // Where a row of q starts, a key of k, and its value in v.
  [[nodiscard]] int64_t row_at(const KvHead& head, int64_t row) const;
  [[nodiscard]] int64_t key_at(const KvHead& head, int64_t key) const {
    return slot(head, key) * d;
  }
  [[nodiscard]] int64_t value_at(const KvHead& head, int64_t key) const {
    return slot(head, key) * value_d;
  }
  [[nodiscard]] int64_t slot(const KvHead& head, int64_t key) const;  // in [B, Sk, Hkv]
  [[nodiscard]] KeyRange visible(const KvHead& head, int64_t row) const;

  // Sets one column of q in all of a head's rows.
  void set_q_column(const KvHead& head, int64_t column, double x);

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

  // Gives each row the logits of a profile, whose levels start as zeros and stay under 8^digits.
  void set_logits(double quantum, int digits, Random random,
                  const std::function<void(LogitProfile&)>& fill);

  // Gives each chosen key one non-zero value, in one column after another, so that the output shows
  // the weights themselves. All of a column's values are the same.
  using Choice = std::function<bool(const KvHead&, int64_t key)>;
  void read_out(Random random, const Choice& chosen);
  // The same for evenly spaced keys, `share` to a column, and any that `also` chooses.
  void read_out_some(Random random, int64_t share = 8, const Choice& also = {});
  // An odd step between keys, so that a column gets `share` of `count`.
  [[nodiscard]] int64_t step_for(int64_t count, int64_t share) const;

  // Gives every element of V a value of either sign, from 1 to 1.75.
  void fill_values(Random random);
};

// The lengths that a probe's sequences take, if the contract has any.
enum class Lengths : uint8_t {
  whole,
  nearly_whole,  // so that each sequence shows what the probe is for
  awkward        // each pass moves them on through kAwkwardLengths
};
constexpr int64_t kAwkwardLengths = 5;

struct AttentionProbe {
  std::string kind;
  std::function<void(AttentionInputBuilder&, Random)> fill;
  int64_t passes = 1;  // a long context, or a shape with few rows, takes several cases
  Lengths lengths = Lengths::nearly_whole;
};
using AttentionProbes = std::vector<AttentionProbe>;

constexpr int kOff = -64;  // a logit whose weight is as good as none

// For a builder whose tensors need not exist.
AttentionProbes operand_probes(const AttentionInputBuilder& outline, bool ragged, bool nan);
AttentionProbes softmax_probes(const AttentionInputBuilder& outline);
AttentionProbes sum_probes(const AttentionInputBuilder& outline);
AttentionProbes extreme_scale_probes(const AttentionInputBuilder& outline);

// One case that shows most faults at any shape, and is cheap to make and to judge.
void survey(AttentionInputBuilder& builder, Random random);

}  // namespace fp8check
