#include "fast/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "fast/parallel.h"
#include "gemm/gemm.h"

namespace fp8check::fast {
namespace {

constexpr int64_t kHugePage = 1 << 21;

}  // namespace

void prefer_huge_pages([[maybe_unused]] std::byte* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kHugePage);
  if (bytes < skipped + kHugePage) return;
  // It is only advice, so a refusal does no harm.
  madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void for_each_band(int64_t rows, int64_t row_bytes,
                   const std::function<void(int64_t, int64_t)>& body) {
  // Threads then seldom wait for each other's page faults.
  const int64_t band = ceil_div(kHugePage, std::max<int64_t>(row_bytes, 1));
  if (rows <= band) return body(0, rows);
  parallel_for(ceil_div(rows, band),
               [&](int64_t i) { body(i * band, std::min(rows, (i + 1) * band)); });
}

void copy(const std::byte* from, int64_t bytes, std::byte* to) {
  for_each_band(bytes, 1, [&](int64_t first, int64_t end) {
    std::copy(from + first, from + end, to + first);
  });
}

bool equal(const std::byte* first, const std::byte* second, int64_t bytes) {
  std::atomic<bool> same = true;
  for_each_band(bytes, 1, [&](int64_t begin, int64_t end) {
    if (same && !std::equal(first + begin, first + end, second + begin)) same = false;
  });
  return same;
}

}  // namespace fp8check::fast
