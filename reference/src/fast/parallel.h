// Threads. Results never depend on how many there are.
#pragma once

#include <cstdint>
#include <functional>

namespace fp8check::fast {

// Calls body(i) for each i in [0, count), in any order. An exception reaches the caller.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

// While one lasts, parallel_for calls `poll` on this thread between items. It may throw, to stop.
class Polling {
 public:
  explicit Polling(std::function<void()> poll);
  ~Polling();
  Polling(const Polling&) = delete;
  Polling& operator=(const Polling&) = delete;

 private:
  std::function<void()> poll_;
  const std::function<void()>* outer_;
};

// Limits the whole process to this many threads; 0 lifts the limit.
void limit_threads(int threads);

// A rectangle of an output matrix.
struct Tile {
  int64_t row, column, rows, columns;
  [[nodiscard]] int64_t size() const { return rows * columns; }
};

// Covers an m x n matrix with tiles that depend on m and n alone, and visits them in parallel.
// Every tile starts at a multiple of 16 in both directions.
void for_each_tile(int64_t m, int64_t n, const std::function<void(const Tile&)>& body);

}  // namespace fp8check::fast
