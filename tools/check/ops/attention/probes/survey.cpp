// The probe that every shape of the covering design gets. A head has a few types of query and of
// key, and all rows of one type are copies, so the case is cheap to make and to judge.
//
// Each type of key has its own column of V. So an output element counts the keys of one type, at
// the weight that the row's type gives them. Even types are stretches of the context, which show a
// lost tile or page. Odd ones are scattered, and show keys and values that do not belong together.
#include <algorithm>
#include <cstring>

#include "core/random_data.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

constexpr int64_t kKeysOfAType = 32;
constexpr int64_t kMostQueryTypes = 16;

class SurveyHead {
 public:
  SurveyHead(AttentionInputBuilder& builder, KvHead& head)
      : builder_(builder),
        head_(head),
        random_(head.random),
        columns_(shuffled(builder.d, random_)),
        query_types_(
            std::min(builder.rows(),
                     std::clamp(builder.d / 4, std::min<int64_t>(builder.d, 3), kMostQueryTypes))),
        first_pair_(query_types_ + (builder.d - query_types_) % 2) {
    // Columns differ in size and sign, so that no two can be swapped.
    constexpr int kChoices = 6;
    std::array<std::array<uint32_t, kChoices>, 4> codes{};
    for (int i = 0; i < kChoices; ++i) {
      const double size = (i % 2 == 0 ? 1 : -1) * pow2(i / 2);
      codes[0][i] = nearest_code(builder.q.dtype(), 4 * size);
      codes[1][i] = nearest_code(builder.q.dtype(), 8 * size);
      codes[2][i] = nearest_code(builder.k.dtype(), 2 * builder.k_factor(head) / size);
      codes[3][i] = nearest_code(builder.k.dtype(), -2 * builder.k_factor(head) / size);
    }
    for (int64_t d = 0; d < builder.d; ++d) {
      const int64_t choice = random_.below(kChoices);
      for (const int doubled : {0, 1}) q_codes_[doubled].push_back(codes[doubled][choice]);
      k_codes_.push_back(codes[2 + d % 2][choice]);
    }
  }

  void fill_queries() {
    Tensor& q = builder_.q;
    const int64_t size = size_of(q.dtype());
    std::vector<int64_t> first(2 * query_types_, -1);  // of each type, under each q_factor()
    for (int64_t row = 0; row < builder_.rows(); ++row) {
      const int64_t type = row < query_types_ ? row : random_.below(query_types_);
      const double factor = builder_.q_factor(head_, row);
      const int64_t at = builder_.row_at(head_, row);
      int64_t& original = first[2 * type + (factor > 1 ? 1 : 0)];
      if (original < 0) {
        write_query(original = at, type, factor);
      } else {
        std::memcpy(q.data() + at * size, q.data() + original * size, builder_.d * size);
      }
    }
  }

  // A long context has too many keys to count. Evenly spaced ones are counted, and both ends.
  void fill_keys() {
    const int64_t visible = std::min(head_.seen.size(), builder_.most_visible());
    const int64_t step = builder_.step_for(visible, kKeysOfAType);
    const int64_t phase = random_.below(step);
    const int64_t pairs = ceil_div(visible, 2 * step);
    const int64_t stretches = std::min(pairs, std::max<int64_t>(builder_.value_d / 2, 2));
    key_types_ = 2 * stretches;
    std::vector<int64_t> first(key_types_ + 1, -1);  // the last type is not counted
    int64_t counted = 0;
    bool in_stretch = false;  // one key of each two is
    for (int64_t key = 0; key < builder_.keys; ++key) {
      int64_t type = key_types_;
      if (key % step == phase || key == head_.seen.begin || key == head_.seen.end - 1) {
        in_stretch = counted % 2 == 0 ? random_.below(2) == 0 : !in_stretch;
        type = in_stretch ? 2 * (counted / 2 * stretches / pairs % stretches)
                          : 2 * random_.below(stretches) + 1;
        ++counted;
      }
      first[type] < 0 ? write_key(first[type] = key, type) : copy_key(first[type], key);
    }
  }

 private:
  // Each type of query has a column, where a key holds half of its logit. The other columns are in
  // pairs whose products are logits of 1/2 and -1/2, so any one that is wrong moves a weight.
  void write_query(int64_t at, int64_t type, double factor) {
    builder_.q.set_value(at + columns_[type], 32 * factor);
    write_pairs(builder_.q, at, q_codes_[factor > 1 ? 1 : 0]);
  }

  // In steps of a factor of 4. The maximum is in the middle stretch, so it moves in either order of
  // tiles. The first two types always differ, since a short context has no others.
  int depth(int64_t key_type, int64_t query_type) {
    if (key_type == key_types_) return 20;
    if (key_type == key_types_ / 4 * 2) return 0;
    if (key_type >= 2) return random_.between(1, 3);
    return 1 + static_cast<int>((key_type + query_type) % 3);
  }

  // Logits are -8 to -14, so an unmasked key of zeros outweighs them. They are as far apart as an
  // unscaled e4m3 weight stays normal, which magnifies a wrong scale.
  void write_key(int64_t key, int64_t type) {
    const double factor = builder_.k_factor(head_);
    const int64_t at = builder_.key_at(head_, key);
    for (int64_t i = 0; i < query_types_; ++i) {
      const double half = 4 + depth(type, i);
      builder_.k.set_value(at + columns_[i], -factor * half);
    }
    write_pairs(builder_.k, at, k_codes_);
    if (type == key_types_) return;
    const int64_t period = std::min(key_types_, builder_.value_d);
    for (int64_t d = type % period; d < builder_.value_d; d += period) {
      const double sign = period < key_types_ ? 1 : random_.sign();  // a column never cancels
      builder_.v.set_value(builder_.value_at(head_, key) + d, sign * (1 + 15 * random_.uniform()));
    }
  }

  // Each pair gets a random sign.
  void write_pairs(Tensor& tensor, int64_t at, const std::vector<uint32_t>& codes) {
    const uint32_t sign_bit = format_of(tensor.dtype()).sign_bit();
    for (int64_t i = first_pair_; i < builder_.d; i += 2) {
      const uint32_t sign = sign_bit * (random_.bits() % 2);
      for (const int64_t j : {i, i + 1}) tensor.set_code(at + columns_[j], codes[j] ^ sign);
    }
  }

  void copy_key(int64_t from, int64_t to) {
    std::byte* k = builder_.k.data();
    std::byte* v = builder_.v.data();
    std::memcpy(k + builder_.key_at(head_, to), k + builder_.key_at(head_, from), builder_.d);
    std::memcpy(v + builder_.value_at(head_, to), v + builder_.value_at(head_, from),
                builder_.value_d);
  }

  AttentionInputBuilder& builder_;
  const KvHead& head_;
  Random& random_;
  std::vector<int64_t> columns_;
  int64_t query_types_, first_pair_, key_types_ = 0;
  // For each of `columns_`. Those of q are under a q_factor() of 1, and of 2.
  std::array<std::vector<uint32_t>, 2> q_codes_;
  std::vector<uint32_t> k_codes_;
};

}  // namespace

void survey(AttentionInputBuilder& builder, Random random) {
  builder.calibrate(1.0 / 16, true, random.fork(0));
  builder.for_each_head(random.fork(1), [&](KvHead& head) {
    SurveyHead own(builder, head);
    own.fill_queries();
    own.fill_keys();
  });
}

}  // namespace fp8check
