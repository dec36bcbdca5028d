#include "fast/attention.h"

#include <algorithm>
#include <numeric>

#include "fast/dense.h"
#include "fast/parallel.h"
#include "gemm.h"

namespace fp8check::fast {
namespace {

constexpr int64_t kMostRows = 128;
constexpr int64_t kMostLogits = 1 << 20;  // in a block, unless one row has more
constexpr int64_t kTile = 256;            // keys in one product

// Radii and variances are summed in f32. This lifts them clear of its subnormals, and the floor and
// the margin keep a sum from falling under the true one.
constexpr double kLift = 0x1p60, kFloor = 0x1p-150, kMargin = 1 + 2 * kTile * 0x1p-24;

// Some rows of a head, over all the keys that any of them sees. Each array holds one matrix of
// [rows, kTile] for each tile of keys.
class Block {
 public:
  Block(const Head& head, int64_t first, int64_t rows) : head_(head), size_(head.attention().d()) {
    KeyRange seen{head.keys(), 0};
    for (int64_t row = first; row < std::min(first + rows, head.rows()); ++row) {
      const KeyRange keys = queries_.emplace_back(head.query(row)).keys;
      if (keys.size() > 0) seen = {std::min(seen.begin, keys.begin), std::max(seen.end, keys.end)};
    }
    if (seen.size() > 0) keys_ = seen;
    rows_ = std::ssize(queries_);
    tile_ = std::clamp<int64_t>(keys_.size(), 1, kTile);
    multiply_keys();
  }

  [[nodiscard]] double spread(const HeadFacts& facts) const {
    double most = 0;
    for (int64_t i = 0; i < rows_; ++i) most = std::max(most, logits(facts, i).spread());
    return most;
  }

  // Overwrites the dots.
  std::vector<EstimatedRow> estimate(const HeadFacts& facts, double tile_spread) {
    thread_local std::vector<float> radii;
    thread_local std::vector<float> variances;
    radii.assign(dots_.size(), 0);
    variances.clear();
    std::vector<Weights> weights;
    for (int64_t i = 0; i < rows_; ++i) {
      Weights& row = weights.emplace_back(head_, facts, logits(facts, i), tile_spread);
      for (int64_t tile = 0; tile < tiles(); ++tile) {
        std::fill_n(&dots_[(tile * rows_ + i) * tile_], tile_, 0.0);
      }
      if (!row.variances.empty()) variances.resize(dots_.size());
      for_each_run(i, [&](int64_t at, int64_t key, int64_t count) {
        std::copy_n(&row.exact[key], count, &dots_[at]);
        for (int64_t j = 0; j < count; ++j) radii[at + j] = lifted(row.radii[key + j], kFloor);
        for (int64_t j = 0; j < count && !row.variances.empty(); ++j) {
          variances[at + j] = lifted(row.variances[key + j], 0x1p-110);
        }
      });
      row.exact = row.radii = row.variances = std::vector<double>();
    }

    const std::vector<WeightedSums> sums = multiply_values(facts, radii, variances);
    std::vector<EstimatedRow> rows;
    for (int64_t i = 0; i < rows_; ++i) {
      const auto own = std::span(sums).subspan(i * size_, size_);
      rows.push_back({queries_[i].row, finish_row(head_, facts, queries_[i], weights[i], own)});
    }
    return rows;
  }

 private:
  // A thread has one block at a time, and keeps its memory: new pages cost a fifth of the work.
  static std::vector<double>& storage() {
    thread_local std::vector<double> kept;
    return kept;
  }
  static float lifted(double x, double floor) {
    return static_cast<float>(std::max(x, floor) * kLift);
  }
  [[nodiscard]] int64_t tiles() const { return ceil_div(keys_.size(), tile_); }

  // Calls visit(index in an array, key counted from the row's first, count) along a row's keys.
  template <class Visit>
  void for_each_run(int64_t i, const Visit& visit) const {
    const KeyRange own = queries_[i].keys;
    for (int64_t key = own.begin; key < own.end;) {
      const int64_t column = (key - keys_.begin) % tile_;
      const int64_t count = std::min(tile_ - column, own.end - key);
      visit(((key - keys_.begin) / tile_ * rows_ + i) * tile_ + column, key - own.begin, count);
      key += count;
    }
  }

  [[nodiscard]] Logits logits(const HeadFacts& facts, int64_t i) const {
    std::vector<double> dots(queries_[i].keys.size());
    for_each_run(i, [&](int64_t at, int64_t key, int64_t count) {
      std::copy_n(&dots_[at], count, &dots[key]);
    });
    return {head_, facts, queries_[i], dots};
  }

  void multiply_keys() {
    dots_.resize(tiles() * rows_ * tile_);
    std::vector<double> q;
    for (const Query& query : queries_) q.insert(q.end(), query.values.begin(), query.values.end());
    std::vector<double> k(tile_ * size_);
    for (int64_t tile = 0; tile < tiles(); ++tile) {
      const int64_t first = keys_.begin + tile * tile_;
      for (int64_t j = 0; j < std::min(tile_, keys_.end - first); ++j) {
        head_.key(first + j, &k[j * size_]);
      }
      compute(
          Product<double>{q.data(), k.data(), &dots_[tile * rows_ * tile_], rows_, tile_, size_});
    }
  }

  [[nodiscard]] std::vector<WeightedSums> multiply_values(
      const HeadFacts& facts, const std::vector<float>& radii,
      const std::vector<float>& variances) const {
    const Aligned aligned(head_, head_.attention().v.dtype());
    const double unit = facts.largest_value > 0 ? pow2(exponent_of(facts.largest_value)) : 1;
    const double per_unit = 1 / unit;
    std::vector<double> row(size_);
    std::vector<double> values(tile_ * size_);
    std::vector<float> magnitudes(values.size());
    std::vector<float> squares(values.size());
    std::vector<WeightedSums> sums(rows_ * size_);
    std::vector<double> exact(sums.size());
    std::vector<float> radius(sums.size());
    std::vector<float> variance(sums.size());
    for (int64_t tile = 0; tile < tiles(); ++tile) {
      const int64_t first = keys_.begin + tile * tile_;
      for (int64_t j = 0; j < std::min(tile_, keys_.end - first); ++j) {
        head_.value(first + j, row.data());
        for (int64_t d = 0, i = j * size_; d < size_; ++d, ++i) {
          values[i] = std::isfinite(row[d]) ? row[d] : 0;
          magnitudes[i] = static_cast<float>(aligned(row[d]) * per_unit);
          squares[i] = static_cast<float>(values[i] * per_unit * (values[i] * per_unit));
        }
      }
      const int64_t at = tile * rows_ * tile_;
      const auto add = [&]<class T>(const std::vector<T>& weights, const std::vector<T>& v,
                                    std::vector<T>& to) {
        compute(Product<T>{&weights[at], v.data(), to.data(), rows_, size_, tile_, false});
      };
      add(dots_, values, exact);
      add(radii, magnitudes, radius);
      if (!variances.empty()) add(variances, squares, variance);
      for (size_t i = 0; i < sums.size(); ++i) {
        sums[i].exact += exact[i];
        sums[i].radius += radius[i] * (unit * kMargin / kLift);
        sums[i].variance += variance[i] * (unit * unit / kLift);
      }
    }
    return sums;
  }

  const Head& head_;
  int64_t size_, rows_ = 0, tile_ = 0;
  KeyRange keys_;
  std::vector<Query> queries_;
  std::vector<double>& dots_ = storage();
};

}  // namespace

void estimate(const Attention& attention,
              const std::function<void(std::span<const EstimatedRow>)>& visit) {
  parallel_for(std::ssize(attention.sequences) * attention.kv_heads(), [&](int64_t index) {
    const Head head(attention, index);
    const HeadFacts facts(head);
    const int64_t rows = std::clamp<int64_t>(kMostLogits / (head.keys() + 1), 1, kMostRows);
    const int64_t blocks = ceil_div(head.rows(), rows);
    std::vector<double> spreads(blocks + 1);
    if (attention.contract.lift_per_tile) {
      parallel_for(blocks,
                   [&](int64_t i) { spreads[i] = Block(head, i * rows, rows).spread(facts); });
    }
    const double spread = *std::max_element(spreads.begin(), spreads.end());
    parallel_for(blocks,
                 [&](int64_t i) { visit(Block(head, i * rows, rows).estimate(facts, spread)); });
  });
}

}  // namespace fp8check::fast
