// Attention on FP8 keys and values, and the roundings that its contract states. With x[j] the
// logit of visible key j in powers of two, and w[j] = 2^(x[j] - max x):
//   out[d] = v_scale * sum of w[j] * v[j,d] / sum of w[j]
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <vector>

#include "attention/cache.h"
#include "units/unit.h"

namespace fp8check {

// With a p_scale of this or more, e4m3 holds a weight of 2^-16.
constexpr double kLeastSafePScale = 128;

// A legal tile holds at least this many consecutive keys.
constexpr int64_t kLeastTile = 16;

struct AttentionContract {
  enum class Causal : uint8_t { none, bottom_right, top_left };
  enum class Prescale : uint8_t {
    none,
    q,  // q is multiplied by softmax_scale * log2(e), and rounded to its format again
    qk  // q and k are each multiplied by sqrt(softmax_scale), and rounded again
  };

  double softmax_scale = 1;
  Causal causal = Causal::none;
  int64_t window = 0;  // a row sees keys less than this far from its own position; 0: all

  Dtype dequantize = Dtype::f32;  // if 16-bit, each code times its scale is rounded to it first
  Prescale prescale = Prescale::none;
  Dtype scores = Dtype::f32;  // if 16-bit, q.k is rounded to it, and again once it is scaled

  Dtype weights = Dtype::e4m3fn;  // what they are cast to before they multiply v
  double p_scale = 1;             // multiplies them before the cast
  bool p_scale_per_tile = false;  // `p_scale` is then the format's largest value
  // The kernel may scale them by any factor from kLeastSafePScale up, or per tile. `p_scale` is
  // then what a kernel gets if it asks.
  bool any_p_scale = false;
  // For the bound alone: the kernel's factor is unknown, but at least `p_scale`, and its cast moves
  // it by at most this share.
  std::optional<double> p_scale_rounding{};
  bool promoted = true;         // false: the sum over keys may stay in a narrow unit
  Dtype partials = Dtype::f32;  // the outputs of splits of the keys may be rounded to this
  Dtype out = Dtype::bf16;
  bool late_v_scale = false;    // the output may be rounded before v_scale multiplies it, and again
  bool any_empty_rows = false;  // a row that sees no key may hold anything, and not just zeros

  // The formats in which q and k reach the matrix unit, and in which the weights and v do.
  [[nodiscard]] std::array<Dtype, 2> logit_formats(Dtype q, Dtype k) const;
  [[nodiscard]] std::array<Dtype, 2> value_formats(Dtype v) const;
};

struct Sequence {
  int64_t queries;  // later rows of the output are zero
  int64_t start;    // the position of key 0
  int64_t keys;
  std::vector<int64_t> blocks;  // where each page of positions is

  [[nodiscard]] int64_t slot_of(int64_t key, int64_t page) const {
    return blocks[(start + key) / page] * page + (start + key) % page;
  }
};

// The keys [begin, end) of a sequence.
struct KeyRange {
  int64_t begin = 0, end = 0;
  [[nodiscard]] int64_t size() const { return end - begin; }
  [[nodiscard]] KeyRange within(KeyRange other) const {
    const KeyRange both{std::max(begin, other.begin), std::min(end, other.end)};
    return both.size() > 0 ? both : KeyRange{};
  }
};

// The shortest range that holds both.
inline KeyRange hull(KeyRange x, KeyRange y) {
  if (x.size() == 0 || y.size() == 0) return x.size() == 0 ? y : x;
  return {std::min(x.begin, y.begin), std::max(x.end, y.end)};
}

KeyRange visible_keys(const AttentionContract& contract, const Sequence& sequence, int64_t query);

struct Attention {
  Tensor q;    // [B, Sq, Hq, D], contiguous
  Cache k, v;  // V's head size may differ from D, and is that of the output
  std::vector<Sequence> sequences;
  std::vector<float> q_scales;            // [B, Hq]
  std::vector<float> k_scales, v_scales;  // [B, Hkv]
  AttentionContract contract;

  [[nodiscard]] int64_t queries() const { return q.shape()[1]; }
  [[nodiscard]] int64_t heads() const { return q.shape()[2]; }
  [[nodiscard]] int64_t d() const { return q.shape()[3]; }
  [[nodiscard]] int64_t value_d() const { return v.size().d; }
  [[nodiscard]] int64_t kv_heads() const { return k.size().heads; }
  // Query head h uses KV head h / group().
  [[nodiscard]] int64_t group() const { return heads() / kv_heads(); }
  // Whether q and k reach the matrix unit as FP8.
  [[nodiscard]] bool has_fp8_logits() const;
  [[nodiscard]] std::array<Dtype, 2> logit_formats() const {
    return contract.logit_formats(q.dtype(), k.dtype());
  }
  [[nodiscard]] std::array<Dtype, 2> value_formats() const {
    return contract.value_formats(v.dtype());
  }

  // These take a row's position in [B, Sq, Hq]. The contract says nothing of a free row.
  [[nodiscard]] bool sees_no_key(int64_t row) const;
  [[nodiscard]] bool is_free(int64_t row) const {
    return contract.any_empty_rows && sees_no_key(row);
  }
};

// One row of the output: a query and a query head.
struct Query {
  int64_t row;  // its position in [B, Sq, Hq]
  KeyRange keys;
  std::vector<double> values;  // as they are multiplied
  double scale;                // takes q.k to a natural logit
  float q_scale;               // its share of that: 1 if the values hold it already
};

// One KV head of one sequence, with the rows that use it.
class Head {
 public:
  // `index` is its position in [B, Hkv].
  Head(const Attention& attention, int64_t index);

  [[nodiscard]] const Attention& attention() const { return attention_; }
  [[nodiscard]] const AttentionContract& contract() const { return attention_.contract; }
  [[nodiscard]] int64_t keys() const { return sequence_.keys; }
  [[nodiscard]] int64_t rows() const { return attention_.queries() * attention_.group(); }
  // What is left to apply after the products.
  [[nodiscard]] double k_scale() const { return k_scale_; }
  [[nodiscard]] double v_scale() const { return v_scale_; }

  // Rows go by query, then by head.
  [[nodiscard]] Query query(int64_t row) const;

  // A key's d() elements and its value's value_d(), as they are multiplied.
  void key(int64_t key, double* values) const { fetch(k_, key, values); }
  void value(int64_t key, double* values) const { fetch(v_, key, values); }

  // The same as codes: see Cache::head_at(). Each table has the value of each code.
  using CodeValues = std::array<double, 256>;
  const uint8_t* key_codes(int64_t key, uint8_t* spare) const { return codes_of(k_, key, spare); }
  const uint8_t* value_codes(int64_t key, uint8_t* spare) const { return codes_of(v_, key, spare); }
  [[nodiscard]] const CodeValues& key_table() const { return k_.values; }
  [[nodiscard]] const CodeValues& value_table() const { return v_.values; }

  // The codes of these keys, as [keys, D].
  [[nodiscard]] Tensor key_codes(KeyRange keys) const;

  // The logit in powers of two, for a q.k.
  [[nodiscard]] double logit(const Query& query, double dot) const;

  // q.k for each of the query's keys: in f64, or as one chain on a unit that takes its FP8 codes.
  [[nodiscard]] std::vector<double> dots(const Query& query,
                                         const std::optional<Unit>& unit = {}) const;

 private:
  struct Source {
    const Cache& cache;
    CodeValues values{};
    std::vector<int64_t> starts{};  // of each key
  };
  void locate_keys(Source& source) const;
  [[nodiscard]] int64_t start_of(const Source& source, int64_t key) const;
  const uint8_t* codes_of(const Source& source, int64_t key, uint8_t* spare) const;
  void fetch(const Source& source, int64_t key, double* values) const;

  const Attention& attention_;
  const Sequence& sequence_;
  int64_t index_;
  Source k_, v_;
  double k_scale_, v_scale_;
};

// The reference for one row: no tiles, the contract's roundings, and all else in f64. A row with no
// visible key is zero.
std::vector<double> attend(const Head& head, const Query& query, std::vector<double> dots);

// Its first step. Replaces each q.k of a row by its cast weight, and returns what the weighted sum
// of the values is divided by.
double cast_softmax(const Head& head, const Query& query, std::span<double> dots);

}  // namespace fp8check
