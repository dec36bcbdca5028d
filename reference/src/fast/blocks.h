// The members of Block, each for a whole tile at once. compute() takes at most Gemm::block() of K,
// and row() then gives the results for one row of the tile.
#pragma once

#include <hwy/aligned_allocator.h>

#include "fast/parallel.h"
#include "gemm.h"

namespace fp8check::fast {

enum class Factor : uint8_t { value, weight };

// Block::sum or Block::magnitude, added in T in any order.
template <class T>
class BlockSums {
 public:
  BlockSums(const Gemm& gemm, const Tile& tile, Factor factor);
  void compute(int64_t begin, int64_t length);
  [[nodiscard]] const T* row(int64_t i) const { return &sums_[i * tile_.columns]; }

 private:
  const Gemm& gemm_;
  Tile tile_;
  Factor factor_;
  hwy::AlignedFreeUniquePtr<T[]> a_, b_, sums_;
};

// Block::lowest_bit, where the block's sum is finite.
class LowestBits {
 public:
  LowestBits(const Gemm& gemm, const Tile& tile);
  void compute(int64_t begin, int64_t length);
  [[nodiscard]] const int16_t* row(int64_t i) const { return &bits_[i * width_]; }

 private:
  const Gemm& gemm_;
  Tile tile_;
  int64_t width_;
  std::vector<int16_t> a_, b_, bits_;
};

}  // namespace fp8check::fast
