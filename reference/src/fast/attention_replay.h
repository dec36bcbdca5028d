#pragma once

#include <functional>

#include "attention/schedule.h"

namespace fp8check::fast {

// Some rows of one KV head, with their dots from one unit. It runs on the calling thread.
class ReplayedRows {
 public:
  // The most rows that one should hold, so that memory never grows with the square of the keys.
  static int64_t most_rows(const Head& head);

  ReplayedRows(const Head& head, std::vector<Query> queries, const Unit& logit_unit);

  [[nodiscard]] const Head& head() const { return head_; }
  [[nodiscard]] int64_t size() const { return std::ssize(queries_); }
  [[nodiscard]] const Query& query(int64_t i) const { return queries_[i]; }
  [[nodiscard]] std::span<const float> dots(int64_t i) const;  // of its own keys

  // The bits of replay() for each row, in `columns` from `first_column` on. The schedule's unit for
  // q.k is taken to be this one's.
  using Outputs = std::vector<std::vector<float>>;
  [[nodiscard]] Outputs replay(const AttentionSchedule& schedule, int64_t first_column,
                               int64_t columns) const;
  [[nodiscard]] Outputs replay(const AttentionSchedule& schedule) const {
    return replay(schedule, 0, head_.attention().value_d());
  }

 private:
  const Head& head_;
  std::vector<Query> queries_;
  KeyRange keys_;  // that any of them sees
  std::vector<float> dots_;
};

// Calls visit() from several threads, on blocks that together hold these rows of a head. The rows
// are numbered as for Head::query().
void for_each_block(const Head& head, std::span<const int64_t> rows, const Unit& logit_unit,
                    const std::function<void(int64_t first, const ReplayedRows&)>& visit);

}  // namespace fp8check::fast
