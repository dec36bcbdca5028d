// Laying patterns out in the blocks of a matrix.
#pragma once

#include "ops/quant/probes/patterns.h"

namespace fp8check {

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
void fill_blocks(Case& made, const QuantContract& setting, const Blocks& blocks, const Picker& pick,
                 Random random);

void add_scale(Case& made, float scale);

}  // namespace fp8check
