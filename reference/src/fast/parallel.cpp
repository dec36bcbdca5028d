#include "fast/parallel.h"

#include <tbb/global_control.h>
#include <tbb/parallel_for.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "gemm/gemm.h"

namespace fp8check::fast {
namespace {

thread_local const std::function<void()>* current_poll = nullptr;

}  // namespace

Polling::Polling(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(current_poll, &poll_)) {}

Polling::~Polling() { current_poll = outer_; }

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  tbb::parallel_for(int64_t{0}, count, [&](int64_t i) {
    if (current_poll != nullptr) (*current_poll)();
    body(i);
  });
}

void limit_threads(int threads) {
  static std::optional<tbb::global_control> limit;
  limit.reset();
  if (threads > 0) limit.emplace(tbb::global_control::max_allowed_parallelism, threads);
}

void for_each_tile(int64_t m, int64_t n, const std::function<void(const Tile&)>& body) {
  // Tall enough to repay unpacking B, and small enough for a tile's sums to stay in L2.
  constexpr int64_t kRows = 256;
  constexpr int64_t kColumns = 128;
  const int64_t across = ceil_div(n, kColumns);
  parallel_for(ceil_div(m, kRows) * across, [&](int64_t i) {
    const int64_t row = i / across * kRows;
    const int64_t column = i % across * kColumns;
    body({row, column, std::min(kRows, m - row), std::min(kColumns, n - column)});
  });
}

}  // namespace fp8check::fast
