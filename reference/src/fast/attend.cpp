#include "fast/attend.h"

#include <array>

#include "fast/parallel.h"
#include "fast/vectorised.h"
#include "gemm/gemm.h"

namespace fp8check::fast {
namespace {

constexpr int64_t kAttendedRows = 32;  // share the decoding of K and V
constexpr int64_t kPanel = 32;         // keys that are decoded at a time; sums held in registers

// Adds weights[j] times the first kPanel elements of row j to `sums`, for j in ascending order.
void add_weighted_rows(std::span<const double> weights, const double* rows, int64_t stride,
                       double* sums) {
  vectorised([&] {
    std::array<double, kPanel> held;
    std::copy_n(sums, kPanel, held.begin());
    const double* row = rows;
    for (const double weight : weights) {
#pragma GCC unroll 32
      for (int64_t i = 0; i < kPanel; ++i) held[i] += weight * row[i];
      row += stride;
    }
    std::ranges::copy(held, sums);
  });
}

// Some rows of one head.
class AttendedRows {
 public:
  AttendedRows(const Head& head, int64_t first) : head_(head) {
    for (int64_t row = first; row < std::min(first + kAttendedRows, head.rows()); ++row) {
      keys_ = hull(keys_, queries_.emplace_back(head.query(row)).keys);
    }
    dots_.resize(queries_.size(), std::vector<double>(round_up(keys_.size(), kPanel)));
  }

  void multiply_by_keys(const std::optional<Unit>& unit) {
    if (unit) {
      for (size_t i = 0; i < queries_.size(); ++i) {
        std::ranges::copy(head_.dots(queries_[i], unit), part(i, queries_[i].keys).begin());
      }
      return;
    }
    const int64_t size = head_.attention().d();
    std::vector<double> key(size);
    std::vector<double> transposed(size * kPanel);
    for (int64_t first = keys_.begin; first < keys_.end; first += kPanel) {
      for (int64_t j = 0; j < std::min(kPanel, keys_.end - first); ++j) {
        head_.key(first + j, key.data());
        for (int64_t d = 0; d < size; ++d) transposed[d * kPanel + j] = key[d];
      }
      for (size_t i = 0; i < queries_.size(); ++i) {
        add_weighted_rows(queries_[i].values, transposed.data(), kPanel,
                          &dots_[i][first - keys_.begin]);
      }
    }
  }

  void store_outputs(Tensor& out) {
    std::vector<double> denominators(queries_.size());
    for (size_t i = 0; i < queries_.size(); ++i) {
      denominators[i] = cast_softmax(head_, queries_[i], part(i, queries_[i].keys));
    }
    const int64_t size = head_.attention().value_d();
    const int64_t padded = round_up(size, kPanel);
    const std::vector<double> sums = weighted_values(padded);
    for (size_t i = 0; i < queries_.size(); ++i) {
      for (int64_t d = 0; d < size; ++d) {
        const double x = sums[i * padded + d] * head_.v_scale() / denominators[i];
        out.set_value(queries_[i].row * size + d, queries_[i].keys.size() == 0 ? 0 : x);
      }
    }
  }

 private:
  // A row's dots, and later its weights, for some of its keys.
  std::span<double> part(size_t i, KeyRange keys) {
    return std::span(dots_[i]).subspan(keys.size() == 0 ? 0 : keys.begin - keys_.begin,
                                       keys.size());
  }

  // A row takes only the values that it sees, since the others may be NaN.
  std::vector<double> weighted_values(int64_t padded) {
    std::vector<double> sums(queries_.size() * padded);
    std::vector<double> values(kPanel * padded);
    for (int64_t first = keys_.begin; first < keys_.end; first += kPanel) {
      const KeyRange panel = keys_.within({first, first + kPanel});
      for (int64_t j = 0; j < panel.size(); ++j) head_.value(first + j, &values[j * padded]);
      for (size_t i = 0; i < queries_.size(); ++i) {
        const KeyRange seen = queries_[i].keys.within(panel);
        for (int64_t d = 0; d < padded && seen.size() > 0; d += kPanel) {
          add_weighted_rows(part(i, seen), &values[(seen.begin - first) * padded + d], padded,
                            &sums[i * padded + d]);
        }
      }
    }
    return sums;
  }

  const Head& head_;
  std::vector<Query> queries_;
  KeyRange keys_;  // that any of the rows sees
  std::vector<std::vector<double>> dots_;
};

}  // namespace

void attend_all(const Attention& attention, const std::optional<Unit>& unit, Tensor& out) {
  if (attention.q.size() == 0) return;
  parallel_for(std::ssize(attention.sequences) * attention.kv_heads(), [&](int64_t index) {
    const Head head(attention, index);
    parallel_for(ceil_div(head.rows(), kAttendedRows), [&](int64_t block) {
      AttendedRows rows(head, block * kAttendedRows);
      rows.multiply_by_keys(unit);
      rows.store_outputs(out);
    });
  });
}

}  // namespace fp8check::fast
