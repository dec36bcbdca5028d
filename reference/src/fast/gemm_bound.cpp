// Estimator and Exactness, fed with blocks that are computed a tile at a time.
#include <limits>

#include "fast/blocks.h"
#include "fast/gemm.h"

namespace fp8check::fast {
namespace {

// Whether f32 holds every product exactly, and a block's sum without overflow.
bool fits_f32(const Gemm& gemm) {
  return gemm.a.codes.dtype() != Dtype::bf16 && gemm.b.codes.dtype() != Dtype::bf16;
}

// Calls add(element, block) for each element of the tile and each of its blocks, in ascending K.
// Without `bits`, Block::lowest_bit is not computed.
template <class Sum, class Magnitude, class Add>
void for_each_block(const Gemm& gemm, const Tile& tile, LowestBits* bits, Add add) {
  BlockSums<Sum> sums(gemm, tile, Factor::value);
  BlockSums<Magnitude> magnitudes(gemm, tile, Factor::weight);
  std::vector<double> b_scales(tile.columns);
  for (int64_t begin = 0; begin < gemm.k(); begin += gemm.block()) {
    const int64_t length = std::min(gemm.block(), gemm.k() - begin);
    const int64_t group = gemm.group_at(begin);
    sums.compute(begin, length);
    magnitudes.compute(begin, length);
    if (bits != nullptr) bits->compute(begin, length);
    for (int64_t j = 0; j < tile.columns; ++j) b_scales[j] = gemm.b.scale(tile.column + j, group);
    for (int64_t i = 0; i < tile.rows; ++i) {
      const double a_scale = gemm.a.scale(tile.row + i, group);
      for (int64_t j = 0; j < tile.columns; ++j) {
        add(i * tile.columns + j,
            Block{length, a_scale, b_scales[j], sums.row(i)[j], magnitudes.row(i)[j],
                  bits != nullptr ? bits->row(i)[j] : kNoBit});
      }
    }
  }
}

template <class Magnitude>
std::vector<Estimate> estimate_in(const Gemm& gemm, const Tile& tile) {
  // Covers what the additions of a magnitude can round away.
  const double margin =
      1 + static_cast<double>(gemm.block()) * std::numeric_limits<Magnitude>::epsilon();
  std::vector<Estimator> estimators(tile.size());
  for_each_block<double, Magnitude>(gemm, tile, nullptr, [&](int64_t element, Block block) {
    block.magnitude *= margin;
    estimators[element].add(block);
  });
  std::vector<Estimate> estimates;
  estimates.reserve(tile.size());
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.columns; ++j) {
      estimates.push_back(estimators[i * tile.columns + j].finish(gemm, tile.column + j));
    }
  }
  return estimates;
}

// A sum in f32 is rounded only if its magnitude is at least 2^24 of its lowest bit. No block of
// integers is that large, and Exactness refuses any other that is, rounded or not.
template <class T>
std::optional<std::vector<double>> certify_in(const Gemm& gemm, const Tile& tile) {
  std::vector<Exactness> exactness(tile.size());
  std::vector<double> sums(tile.size());
  LowestBits bits(gemm, tile);
  for_each_block<T, T>(gemm, tile, &bits, [&](int64_t element, const Block& block) {
    exactness[element].add(gemm, block);
    sums[element] += block.sum * (block.a_scale * block.b_scale);
  });
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.columns; ++j) {
      if (!exactness[i * tile.columns + j].holds(gemm, tile.column + j)) return std::nullopt;
      sums[i * tile.columns + j] += bias_in_sum(gemm, tile.column + j);
    }
  }
  return sums;
}

}  // namespace

std::vector<Estimate> estimate(const Gemm& gemm, const Tile& tile) {
  return fits_f32(gemm) ? estimate_in<float>(gemm, tile) : estimate_in<double>(gemm, tile);
}

std::optional<std::vector<double>> certified_sums(const Gemm& gemm, const Tile& tile) {
  const auto certify = fits_f32(gemm) ? certify_in<float> : certify_in<double>;
  // Random data fails on any one element. Two are tried, since rows at either end may be padding.
  if (tile.size() > 2) {
    const Tile first{tile.row, tile.column, 1, 1};
    const Tile last{tile.row + tile.rows - 1, tile.column + tile.columns - 1, 1, 1};
    if (!certify(gemm, first) || !certify(gemm, last)) return std::nullopt;
  }
  return certify(gemm, tile);
}

}  // namespace fp8check::fast
