#include "fast/attention.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <string_view>
#include <unordered_map>

#include "fast/dense.h"
#include "fast/gemm.h"
#include "fast/parallel.h"
#include "fast/vectorised.h"
#include "gemm/gemm.h"

namespace fp8check::fast {
namespace {

constexpr int64_t kMostRows = 192;
constexpr int64_t kMostLogits = 1 << 20;  // in a block, unless one row has more
constexpr int64_t kTile = 256;            // keys in one product

// Radii and variances are summed in f32. This factor keeps them clear of its subnormals, and the
// floor and the margin keep a sum from falling under the true one.
constexpr double kHeadroom = 0x1p60, kFloor = 0x1p-150, kMargin = 1 + 2 * kTile * 0x1p-24;

constexpr int64_t kPanel = Panels<double>::kWidth;

// Sorts the rows of one KV head into groups that have the same query, scale and keys.
class RowGroups {
 public:
  RowGroups(const Attention& all, int64_t index, const RowSet& chosen) {
    const int64_t batch = index / all.kv_heads();
    const int64_t first_head = index % all.kv_heads() * all.group();
    const int64_t row_bytes = all.d() * size_of(all.q.dtype());
    const int64_t heads = all.heads(), group = all.group();
    const auto position = [&, queries = all.queries()](int64_t query, int64_t member) {
      return (batch * queries + query) * heads + first_head + member;
    };
    std::unordered_map<Traits, int64_t, Traits> numbers;
    std::vector<std::pair<int64_t, int64_t>> members;  // each row's group and position
    for (int64_t query = 0; query < all.queries(); ++query) {
      const KeyRange keys = visible_keys(all.contract, all.sequences[batch], query);
      for (int64_t member = 0; member < group; ++member) {
        if (!chosen.empty() && !chosen[position(query, member)]) continue;
        const auto* codes = all.q.data() + position(query, member) * row_bytes;
        const Traits traits{
            {reinterpret_cast<const char*>(codes), static_cast<size_t>(row_bytes)},
            std::bit_cast<uint32_t>(all.q_scales[batch * heads + first_head + member]),
            keys.begin,
            keys.end};
        const auto [found, is_new] =
            numbers.try_emplace(keys.size() > 0 ? traits : Traits{}, count());
        if (is_new) {
          firsts_.push_back(query * group + member);
          starts_.push_back(0);
        }
        ++starts_[members.emplace_back(found->second, position(query, member)).first];
      }
    }
    starts_.push_back(0);
    std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), int64_t{0});
    std::vector<int64_t> next = starts_;
    positions_.resize(members.size());
    for (const auto& [number, row] : members) positions_[next[number]++] = row;
  }

  [[nodiscard]] int64_t count() const { return std::ssize(firsts_); }
  // As Head::query() takes it. Groups are in the order of their first rows.
  [[nodiscard]] int64_t first_row(int64_t group) const { return firsts_[group]; }
  [[nodiscard]] std::span<const int64_t> positions(int64_t group) const {
    return {positions_.data() + starts_[group], positions_.data() + starts_[group + 1]};
  }

 private:
  struct Traits {
    std::string_view codes;
    uint32_t scale;
    int64_t begin, end;

    bool operator==(const Traits&) const = default;
    size_t operator()(const Traits& of) const {
      return std::hash<std::string_view>()(of.codes) + of.scale + of.begin * 0x9E3779B9 + of.end;
    }
  };

  std::vector<int64_t> firsts_, starts_, positions_;
};

// One row of each of some groups, over all the keys that any of them sees.
class Block {
 public:
  Block(const Head& head, const RowGroups& groups, int64_t first, int64_t rows)
      : head_(head),
        groups_(groups),
        first_(first),
        key_size_(head.attention().d()),
        value_size_(head.attention().value_d()) {
    for (int64_t i = first; i < std::min(first + rows, groups.count()); ++i) {
      keys_ = hull(keys_, queries_.emplace_back(head.query(groups.first_row(i))).keys);
    }
    rows_ = std::ssize(queries_);
    tile_ = std::clamp(round_up(keys_.size(), kPanel), kPanel, kTile);
    stride_ = round_up(keys_.size(), tile_) + 16;  // so that rows fall in different cache sets
    dots_ = kept<double, 0>();
    const Attention& all = head.attention();
    const bool as_stored = all.has_fp8_logits() && key_size_ > 0 &&
                           all.contract.prescale == AttentionContract::Prescale::none;
    as_stored ? multiply_key_codes() : multiply_keys();
  }

  [[nodiscard]] double spread(const HeadFacts& facts) const {
    double most = 0;
    for (int64_t i = 0; i < rows_; ++i) most = std::max(most, logits(facts, i).spread());
    return most;
  }

  // Overwrites the dots.
  std::vector<EstimatedRows> estimate(const HeadFacts& facts, double tile_spread) {
    auto* radii = kept<float, 0>();
    auto* variances = kept<float, 1>();
    std::vector<Weights> weights;
    bool varied = false;
    for (int64_t i = 0; i < rows_; ++i) {
      Weights& row = weights.emplace_back(head_, facts, logits(facts, i), tile_spread);
      store(i, row.exact, dots_, [](double x) { return x; });
      store(i, row.radii, radii, [](double x) { return to_f32(x, kFloor); });
      store(i, row.variances, variances, [](double x) { return to_f32(x, 0x1p-110); });
      varied = varied || !row.variances.empty();
      for (auto* used : {&row.exact, &row.radii, &row.variances}) *used = std::vector<double>();
    }

    const Sums all = multiply_values(facts, radii, varied ? variances : nullptr);
    std::vector<EstimatedRows> rows;
    std::vector<WeightedSums> sums(value_size_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t d = 0, at = i * round_up(value_size_, kPanel); d < value_size_; ++d, ++at) {
        sums[d] = {all.exact[at], all.radius[at], all.variance[at]};
      }
      rows.push_back(
          {groups_.positions(first_ + i), finish_row(head_, facts, queries_[i], weights[i], sums)});
    }
    return rows;
  }

 private:
  struct Sums {
    std::vector<double> exact, radius, variance;
  };

  // An array of [rows, stride]. A thread has one block at a time, and keeps its memory: new pages
  // cost a fifth of the work.
  template <class T, int kWhich>
  [[nodiscard]] T* kept() const {
    thread_local std::vector<T> memory;
    if (std::ssize(memory) < rows_ * stride_) memory.resize(rows_ * stride_);
    return memory.data();
  }

  static float to_f32(double x, double floor) {
    return static_cast<float>(std::max(x, floor) * kHeadroom);
  }

  // Where a row's own keys start in it.
  [[nodiscard]] int64_t start_of(int64_t i) const {
    return queries_[i].keys.size() > 0 ? queries_[i].keys.begin - keys_.begin : 0;
  }

  // Fills row i of an array: the values at its own keys, and zeros elsewhere.
  template <class T, class Convert>
  void store(int64_t i, const std::vector<double>& values, T* array, Convert convert) const {
    T* row = array + i * stride_;
    T* own = std::fill_n(row, start_of(i), T{0});
    for_each_index(std::ssize(values),
                   [=, from = values.data()](int64_t j) { own[j] = convert(from[j]); });
    std::fill(own + values.size(), row + stride_, T{0});
  }

  [[nodiscard]] Logits logits(const HeadFacts& facts, int64_t i) const {
    const double* own = dots_ + i * stride_ + start_of(i);
    return {head_, facts, queries_[i], {own, own + queries_[i].keys.size()}};
  }

  // Twice as fast for e4m3.
  void multiply_key_codes() {
    const Tensor& all = head_.attention().q;
    Tensor q(all.dtype(), {rows_, key_size_});
    for (int64_t i = 0; i < rows_; ++i) {
      std::copy_n(all.data() + queries_[i].row * key_size_, key_size_, q.data() + i * key_size_);
    }
    dot_products(q, head_.key_codes(keys_), {dots_, stride_});
  }

  void multiply_keys() {
    std::vector<double> q;
    for (const Query& query : queries_) q.insert(q.end(), query.values.begin(), query.values.end());
    std::vector<double> key(key_size_);
    Panels<double> k(key_size_, tile_);
    for (int64_t first = 0; first < keys_.size(); first += tile_) {
      for (int64_t j = 0; j < std::min(tile_, keys_.size() - first); ++j) {
        head_.key(keys_.begin + first + j, key.data());
        double* column = &k.at(0, j);
        for (int64_t d = 0; d < key_size_; ++d) column[d * kPanel] = key[d];
      }
      multiply({q.data(), key_size_}, k, rows_, {dots_ + first, stride_});
    }
  }

  // Each sum is [rows, V's head size in whole panels]. There may be no variances.
  [[nodiscard]] Sums multiply_values(const HeadFacts& facts, const float* radii,
                                     const float* variances) const {
    const Aligned aligned(head_, head_.attention().v.dtype());
    const double unit = facts.largest_value > 0 ? pow2(exponent_of(facts.largest_value)) : 1;
    Panels<double> values(tile_, value_size_);
    Panels<float> magnitudes(tile_, value_size_);
    Panels<float> squares(tile_, value_size_);
    const int64_t width = values.columns();
    std::vector<double> row(width);
    std::vector<double> wide_part(rows_ * width);
    std::vector<float> narrow_part(rows_ * width);
    Sums sums{wide_part, wide_part, wide_part};
    for (int64_t first = 0; first < keys_.size(); first += tile_) {
      for (int64_t j = 0; j < std::min(tile_, keys_.size() - first); ++j) {
        head_.value(keys_.begin + first + j, row.data());
        for (int64_t d = 0; d < width; d += kPanel) std::copy_n(&row[d], kPanel, &values.at(j, d));
      }
      for_each_index(tile_ * width,
                     [aligned, per_unit = 1 / unit, v = values.data(),
                      magnitude = magnitudes.data(), square = squares.data()](int64_t i) {
                       const double x = std::abs(v[i]) < INFINITY ? v[i] : 0;
                       v[i] = x;
                       magnitude[i] = static_cast<float>(aligned(x) * per_unit);
                       square[i] = static_cast<float>(x * per_unit * (x * per_unit));
                     });
      const auto add = [&]<class T>(const T* weights, const Panels<T>& v, std::vector<T>& part,
                                    double factor, std::vector<double>& sum) {
        multiply({weights + first, stride_}, v, rows_, {part.data(), width});
        for_each_index(rows_ * width, [factor, from = part.data(), to = sum.data()](int64_t i) {
          to[i] += from[i] * factor;
        });
      };
      add(dots_, values, wide_part, 1, sums.exact);
      add(radii, magnitudes, narrow_part, unit * kMargin / kHeadroom, sums.radius);
      if (variances != nullptr) {
        add(variances, squares, narrow_part, unit * unit / kHeadroom, sums.variance);
      }
    }
    return sums;
  }

  const Head& head_;
  const RowGroups& groups_;
  int64_t first_, key_size_, value_size_;
  int64_t rows_ = 0, tile_ = 0, stride_ = 0;
  KeyRange keys_;
  std::vector<Query> queries_;
  double* dots_ = nullptr;
};

}  // namespace

void estimate(const Attention& attention,
              const std::function<void(std::span<const EstimatedRows>)>& visit,
              const RowSet& rows) {
  parallel_for(std::ssize(attention.sequences) * attention.kv_heads(), [&](int64_t index) {
    const RowGroups groups(attention, index, rows);
    if (groups.count() == 0) return;
    const Head head(attention, index);
    const HeadFacts facts(head);
    const int64_t most = std::clamp<int64_t>(kMostLogits / (head.keys() + 1), 1, kMostRows);
    double spread = 0;
    if (attention.contract.p_scale_per_tile) {
      const RowGroups all = rows.empty() ? groups : RowGroups(attention, index, {});
      std::vector<double> spreads(ceil_div(all.count(), most));
      parallel_for(std::ssize(spreads),
                   [&](int64_t i) { spreads[i] = Block(head, all, i * most, most).spread(facts); });
      spread = std::ranges::max(spreads);
    }
    parallel_for(ceil_div(groups.count(), most), [&](int64_t i) {
      visit(Block(head, groups, i * most, most).estimate(facts, spread));
    });
  });
}

}  // namespace fp8check::fast
