// What probes put in a quantizer's blocks, and how that is laid out in a matrix of any shape.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/plan.h"
#include "numerics/format_traits.h"
#include "ops/quant/contract.h"

namespace fp8check {

template <class T>
void extend(std::vector<T>& all, std::vector<T> more) {
  std::ranges::move(more, std::back_inserter(all));
}

// A row and a column of a block, counted back from its last.
using Place = std::pair<int64_t, int64_t>;
constexpr Place kLastPlace{0, 0}, kFirstPlace{-1, -1};

// The contents of one block, or of several if they do not fit. All are values of x's format.
struct BlockPattern {
  std::optional<float> amax;     // none for a random one
  std::vector<float> values{};   // they and amax repeat; none for noise well under amax
  float scale = 0;               // for a static quantizer; 0 for amax / F
  std::optional<Place> place{};  // of amax among noise; none for a random one
  float sign = 0;                // of amax; 0 for a random one
  int binade = 0;                // a random amax is within 2^4 of 2^binade
  std::optional<std::pair<Place, float>> mark{};  // one more value
  std::optional<int64_t> shift{};  // how far along `values` the block starts; none for a random one
};

// Each list starts with what matters most.
using BlockPatterns = std::vector<BlockPattern>;

// The value `steps` codes further from zero than a positive `x` rounded to `dtype`.
float nudged(Dtype dtype, double x, int steps);

// Halfway from each non-negative finite code of an 8- or 16-bit format to the next, or to overflow.
std::vector<double> midpoints(Dtype dtype);

// Under power-of-two scales: every code, every tie and its neighbours, in both signs.
BlockPatterns ties(const QuantContract& contract, const std::vector<Quantizer>& quantizers);

// Under scales of every bf16 mantissa: the inputs whose quotients are nearest to a tie.
BlockPatterns quotients(const QuantContract& contract, const std::vector<Quantizer>& quantizers);

// Zero, tiny and huge blocks, on both sides of every recipe's floor; blocks of one sign; and
// blocks whose other values are only just under amax. For a static scale, the ends of its range.
BlockPatterns magnitudes(const QuantContract& contract);

// amax on both sides of each boundary of each e8m0 rounding mode, in every binade.
BlockPatterns exponents(const QuantContract& contract);

// amax in each row and column of a block, and then again with the other sign; `most` at most.
BlockPatterns positions(int64_t height, int64_t width, int64_t most);

// `value` in each row and column of a block, beside an amax that is a power of two.
BlockPatterns marks(int64_t height, int64_t width, int64_t most, float value);

// For every two recipes that any pattern can tell apart, one that does.
BlockPatterns distinguishing_inputs(const QuantContract& contract);

// For every two ways of writing x * F / amax, inputs that get different codes or scales; and inputs
// that a second rounding tips, however approximate the division.
BlockPatterns hard_quotients(const QuantContract& contract,
                             const std::vector<Quantizer>& quantizers);

// A rectangle of blocks of one size.
struct Region {
  int64_t height, width;            // of each block
  int64_t top, left, down, across;  // in blocks

  [[nodiscard]] bool holds(int64_t i, int64_t j) const {
    return i >= top && i < top + down && j >= left && j < left + across;
  }
};

// The largest blocks first, and then those of any ragged edges and their corner.
std::vector<Region> regions_of(const Blocks& blocks);

// At most `most` patterns that each fit in a block, beside their amax.
BlockPatterns cut(const BlockPatterns& patterns, int64_t block_size, int64_t most);

// The pattern of the block in a row and a column of blocks.
using Picker = std::function<BlockPattern(int64_t, int64_t)>;

// Gives a case its `x`, and its `scale` if that is static.
void fill_blocks(Case& made, const QuantContract& contract, const Blocks& blocks,
                 const Picker& pick, Random random);

void add_scale(Case& made, float scale);

ProbeTable quantizer_probes(const Plan& plan);

}  // namespace fp8check
