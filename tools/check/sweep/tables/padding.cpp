#include "sweep/tables/padding.h"

#include <algorithm>
#include <bit>

#include "gemm/gemm.h"

namespace fp8check::tables {
namespace {

constexpr int64_t kMostScanned = 1 << 18;

int64_t power_above(int64_t m) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(m)); }

// Zero stands for the default kernel.
int64_t row_for(int64_t m, int64_t n, const std::set<int64_t>& tuned, Padding padding) {
  const auto first_of = [&](std::initializer_list<int64_t> tries) {
    const auto* found = std::ranges::find_if(tries, [&](int64_t x) { return tuned.contains(x); });
    return found == tries.end() ? 0 : *found;
  };
  switch (padding) {
    case Padding::fine_then_coarse: {
      const int64_t step = m <= 256 ? 16 : m <= 1024 ? 32 : m <= 4096 ? 64 : 128;
      return first_of({m, round_up(m, step), m > 8192 && n > 4096 ? 8192 : power_above(m)});
    }
    case Padding::compiled:
      return first_of({m, m > 1 && m <= 16 ? 16
                          : m <= 16384     ? power_above(m)
                                           : std::max<int64_t>(m, 20480)});
    case Padding::both: {
      const int64_t row = row_for(m, n, tuned, Padding::compiled);
      return row == row_for(m, n, tuned, Padding::fine_then_coarse) ? row : 0;
    }
    case Padding::experts:
      return first_of({m < 32768 ? power_above(m) : m < 131072 ? 32768 : 131072});
  }
  return 0;
}

}  // namespace

std::vector<int64_t> padded_to(int64_t m, int64_t n, const std::set<int64_t>& tuned,
                               Padding padding) {
  // Only these rows take greater M as well, and without end: twice their own stands for that.
  const bool open = m == 8192 || m == 32768 || m == 131072;
  std::vector<int64_t> sent;
  for (int64_t other = m <= 16 ? 1 : m / 2; other <= std::min(open ? 2 * m : m, kMostScanned);
       ++other) {
    if (!tuned.contains(other) && row_for(other, n, tuned, padding) == m) sent.push_back(other);
  }
  return sent;
}

}  // namespace fp8check::tables
