// What probes put in a quantizer's blocks, whatever their shape.
#pragma once

#include "ops/quant/contract.h"

namespace fp8check {

// A row and a column of a block, counted back from its last.
using Place = std::pair<int64_t, int64_t>;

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
BlockPatterns ties(const QuantContract& setting, const std::vector<Quantizer>& quantizers);

// Under scales of every bf16 mantissa: the inputs whose quotients are nearest to a tie.
BlockPatterns quotients(const QuantContract& setting, const std::vector<Quantizer>& quantizers);

// Zero, tiny and huge blocks, on both sides of every recipe's floor; blocks of one sign; and
// blocks whose other values are only just under amax.
BlockPatterns magnitudes(const QuantContract& setting);

// amax on both sides of each boundary of each e8m0 rounding mode, in every binade.
BlockPatterns exponents(const QuantContract& setting);

// amax in each row and column of a block, and then again with the other sign; `most` at most.
BlockPatterns positions(int64_t height, int64_t width, int64_t most);

// `value` in each row and column of a block, beside an amax that is a power of two.
BlockPatterns marks(int64_t height, int64_t width, int64_t most, float value);

}  // namespace fp8check
