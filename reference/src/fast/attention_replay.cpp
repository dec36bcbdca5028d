// Both products go to multiply(), for many rows at once. All else is the scalar model's RowReplay.
#include "fast/attention_replay.h"

#include <algorithm>
#include <map>

#include "fast/multiply.h"
#include "fast/parallel.h"
#include "fast/vectorised.h"
#include "gemm/gemm.h"
#include "numerics/format_traits.h"

namespace fp8check::fast {
namespace {

constexpr int64_t kMostRows = 64;
constexpr int64_t kMostDots = 1 << 20;  // in a block, unless one row has more
constexpr int64_t kStagedKeys = 128;

// A matrix of codes of one or two bytes, for multiply().
class Operand {
 public:
  explicit Operand(Dtype dtype) : dtype_(dtype) {}

  // Calls write(codes), with a pointer of the right width to rows * columns codes.
  template <class Write>
  Panel filled(int64_t rows, int64_t columns, const Write& write) {
    codes_.resize(rows * columns);
    size_of(dtype_) == 1 ? write(reinterpret_cast<uint8_t*>(codes_.data())) : write(codes_.data());
    return {{dtype_, reinterpret_cast<const std::byte*>(codes_.data())},
            rows,
            columns * size_of(dtype_)};
  }

 private:
  Dtype dtype_;
  std::vector<uint16_t> codes_;
};

// Each stored code as it reaches the unit, in this format.
using OperandCodes = std::array<uint16_t, 256>;
OperandCodes operand_codes(const Head::CodeValues& values, Dtype format) {
  OperandCodes codes{};
  for (size_t code = 0; code < codes.size(); ++code) {
    codes[code] = is_fp8(format) ? code : nearest_code(format, values[code]);
  }
  return codes;
}

// The codes of weights that are values of the format already.
template <class Code>
void encode_weights(Dtype dtype, std::span<const float> weights, Code* codes) {
  const Format& format = format_of(dtype);
  const int dropped = 23 - format.fraction_bits;
  const int32_t rebias = (127 - format.bias) << format.fraction_bits;
  // Added to this, a subnormal is its own code in the low bits.
  const auto shift = static_cast<float>(pow2(format.min_exponent() + dropped));
  const auto least_normal = static_cast<float>(pow2(format.min_exponent()));
  for_each_index(std::ssize(weights), [=, nan = static_cast<int32_t>(format.nan_code)](int64_t j) {
    const float x = weights[j];
    const int32_t normal = (std::bit_cast<int32_t>(x) >> dropped) - rebias;
    const int32_t subnormal = std::bit_cast<int32_t>(x + shift) & 0xFFFF;
    codes[j] = static_cast<Code>(x >= least_normal ? normal : x < least_normal ? subnormal : nan);
  });
}

// Takes rows that have the same splits through their tiles.
class TileProducts {
 public:
  TileProducts(const Head& head, const Unit& unit, int64_t first_column, int64_t columns)
      : head_(head),
        unit_(unit),
        first_column_(first_column),
        columns_(columns),
        spare_(head.attention().value_d()),
        p_(head.attention().value_formats()[0]),
        v_(head.attention().value_formats()[1]),
        table_(operand_codes(head.value_table(), head.attention().value_formats()[1])) {}

  void take(KeyRange tile, std::span<RowReplay* const> rows) {
    const int64_t count = std::ssize(rows);
    const int64_t keys = tile.size();
    weights_.resize(count * keys);
    sums_.resize(count * columns_);
    const auto sums_of = [&](int64_t i) { return std::span(&sums_[i * columns_], columns_); };
    for (int64_t i = 0; i < count; ++i) {
      rows[i]->weigh(tile, std::span(&weights_[i * keys], keys), sums_of(i));
    }
    const Panel p = p_.filled(count, keys, [&](auto* codes) {
      encode_weights(head_.contract().weights, weights_, codes);
    });
    const Panel v = v_.filled(columns_, keys, [&](auto* codes) { transpose_values(tile, codes); });
    multiply(unit_, p, v, keys, sums_.data());
    for (int64_t i = 0; i < count; ++i) rows[i]->add(sums_of(i));
  }

 private:
  template <class Code>
  void transpose_values(KeyRange tile, Code* __restrict to) {
    const int64_t keys = tile.size(), columns = columns_;
    for (int64_t j = 0; j < keys; ++j) {
      const uint8_t* from = head_.value_codes(tile.begin + j, spare_.data()) + first_column_;
      for (int64_t d = 0; d < columns; ++d) to[d * keys + j] = static_cast<Code>(table_[from[d]]);
    }
  }

  const Head& head_;
  const Unit& unit_;
  int64_t first_column_, columns_;
  std::vector<uint8_t> spare_;
  Operand p_, v_;
  OperandCodes table_;  // of v
  std::vector<float> weights_, sums_;
};

}  // namespace

int64_t ReplayedRows::most_rows(const Head& head) {
  return std::clamp<int64_t>(kMostDots / (head.keys() + 1), 1, kMostRows);
}

ReplayedRows::ReplayedRows(const Head& head, std::vector<Query> queries, const Unit& logit_unit)
    : head_(head), queries_(std::move(queries)) {
  for (const Query& query : queries_) keys_ = hull(keys_, query.keys);
  dots_.resize(size() * keys_.size());
  const int64_t length = head.attention().d();
  const auto [q_format, k_format] = head.attention().logit_formats();
  Operand q(q_format), k(k_format);
  const Panel left = q.filled(size(), length, [&]<class Code>(Code* codes) {
    for (const Query& query : queries_) {
      for (const double x : query.values) *codes++ = static_cast<Code>(nearest_code(q_format, x));
    }
  });
  const OperandCodes table = operand_codes(head.key_table(), k_format);
  std::vector<uint8_t> spare(length);
  std::vector<float> part;
  for (int64_t first = keys_.begin; first < keys_.end; first += kStagedKeys) {
    const int64_t count = std::min(kStagedKeys, keys_.end - first);
    const Panel right = k.filled(count, length, [&]<class Code>(Code* __restrict to) {
      for (int64_t j = first; j < first + count; ++j) {
        const uint8_t* from = head.key_codes(j, spare.data());
        for (int64_t d = 0; d < length; ++d) *to++ = static_cast<Code>(table[from[d]]);
      }
    });
    part.assign(size() * count, 0);
    multiply(logit_unit, left, right, length, part.data());
    for (int64_t i = 0; i < size(); ++i) {
      std::copy_n(&part[i * count], count, &dots_[i * keys_.size() + first - keys_.begin]);
    }
  }
}

std::span<const float> ReplayedRows::dots(int64_t i) const {
  const KeyRange own = queries_[i].keys;
  if (own.size() == 0) return {};
  return std::span(dots_).subspan(i * keys_.size() + own.begin - keys_.begin, own.size());
}

ReplayedRows::Outputs ReplayedRows::replay(const AttentionSchedule& schedule, int64_t first_column,
                                           int64_t columns) const {
  std::vector<RowReplay> rows;
  std::map<Tiling::Splits, std::vector<int64_t>> by_splits;
  for (int64_t i = 0; i < size(); ++i) {
    rows.emplace_back(head_, schedule, queries_[i], dots(i), columns);
    if (queries_[i].keys.size() == 0) continue;
    by_splits[schedule.tiling.splits_of(head_.keys(), queries_[i].keys)].push_back(i);
  }
  TileProducts products(head_, schedule.value_unit, first_column, columns);
  std::vector<RowReplay*> seeing;
  for (const auto& [splits, members] : by_splits) {
    KeyRange keys;
    for (const int64_t i : members) keys = hull(keys, queries_[i].keys);
    for (const auto& [tile, ends_split] : schedule.tiling.tiles_of(head_.keys(), keys)) {
      seeing.clear();
      for (const int64_t i : members) {
        if (tile.within(queries_[i].keys).size() > 0) seeing.push_back(&rows[i]);
      }
      if (!seeing.empty()) products.take(tile, seeing);
      for (const int64_t i : members) {
        if (ends_split) rows[i].end_split();
      }
    }
  }
  Outputs outputs;
  for (const RowReplay& row : rows) outputs.push_back(row.outputs());
  return outputs;
}

void for_each_block(const Head& head, std::span<const int64_t> rows, const Unit& logit_unit,
                    const std::function<void(int64_t first, const ReplayedRows&)>& visit) {
  const int64_t most = ReplayedRows::most_rows(head);
  parallel_for(ceil_div(std::ssize(rows), most), [&](int64_t block) {
    const int64_t first = block * most;
    std::vector<Query> queries;
    for (const int64_t row : rows.subspan(first, std::min(most, std::ssize(rows) - first))) {
      queries.push_back(head.query(row));
    }
    visit(first, ReplayedRows(head, std::move(queries), logit_unit));
  });
}

}  // namespace fp8check::fast
