// What probes put in a quantizer's blocks, whatever their shape.
#pragma once

#include "ops/quant/setting.h"

namespace fp8check {

// The contents of one block, or of several if they do not fit. All are values of x's format.
struct Motif {
  std::optional<float> amax;    // none for a random one
  std::vector<float> values{};  // none for noise well under amax
  float scale = 0;              // for a static quantizer; 0 for amax / F
  // A value and where it goes, counted back from the last row and column; by default, amax.
  std::optional<float> marked{};
  std::optional<std::pair<int64_t, int64_t>> place{};
};

// Each list starts with what matters most.
using Motifs = std::vector<Motif>;

// The value `steps` codes further from zero than a positive `x` rounded to `dtype`.
float nudged(Dtype dtype, double x, int steps);

// Halfway from each non-negative finite code of an 8- or 16-bit format to the next, or to overflow.
std::vector<double> midpoints(Dtype dtype);

// Under power-of-two scales: every code, every tie and its neighbours, in both signs.
Motifs ties(const QuantSetting& setting);

// Under scales of every bf16 mantissa: the inputs whose quotients are nearest to a tie.
Motifs quotients(const QuantSetting& setting);

// Zero, tiny and huge blocks, on both sides of every recipe's floor.
Motifs magnitudes(const QuantSetting& setting);

// amax on both sides of each boundary of each e8m0 rounding mode, in every binade.
Motifs exponents(const QuantSetting& setting);

// For every two recipes that the lists above can tell apart, a motif that does.
Motifs separators(const QuantSetting& setting);

// `marked`, or else amax, in `count` rows and columns of a block, or in all if it has no more.
Motifs positions(int64_t height, int64_t width, int64_t count, std::optional<float> marked);

}  // namespace fp8check
