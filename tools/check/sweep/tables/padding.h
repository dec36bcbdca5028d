// How aiter finds a row for an M that has none of its own.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace fp8check::tables {

enum class Padding : uint8_t {
  fine_then_coarse,  // its Python lookup: a multiple of 16 to 128, or else a power of two
  compiled,          // the lookup that is compiled into its row-wise CK modules
  both,              // Python's gives the split, and the compiled one the kernel
  experts
};

// The other M that go to the row at `m`, where `tuned` are those of all rows with its N and K.
std::vector<int64_t> padded_to(int64_t m, int64_t n, const std::set<int64_t>& tuned,
                               Padding padding);

}  // namespace fp8check::tables
