// Laying patterns out in the blocks of a matrix.
#include "ops/quant/judge.h"
#include "ops/quant/probes.h"

namespace fp8check {
namespace {

// Whether a / F, a * (1/F) and 1 / (F/a) are one number, for each F in common use.
bool has_one_scale(Dtype out, float amax) {
  const auto most = static_cast<float>(largest(out));
  return std::ranges::all_of(std::array{most, out == Dtype::e4m3fnuz ? 224 : most}, [&](float f) {
    return amax / f == amax * (1 / f) && amax / f == 1 / (f / amax);
  });
}

// With no recipe declared, it is one whose scale no recipe excuses a wrong last bit of.
float random_amax(const QuantContract& contract, int binade, Random& random) {
  while (true) {
    const double mantissa = 1 + random.uniform();
    const float amax = nudged(contract.in, mantissa * pow2(binade + random.between(-4, 3)), 0);
    if (contract.declared || has_one_scale(contract.out, amax)) return amax;
  }
}

// Fills a block, and returns its amax.
float fill_block(Tensor& x, const QuantContract& contract, const fast::Tile& block,
                 const BlockPattern& pattern, Random random) {
  const float amax = pattern.amax ? *pattern.amax : random_amax(contract, pattern.binade, random);
  const auto peak = [&] {
    return amax * (pattern.sign != 0 ? pattern.sign : static_cast<float>(random.sign()));
  };
  const auto at = [&](const Place& place) {
    const auto back = [](int64_t i, int64_t length) { return length - 1 - (i + length) % length; };
    return back(place.first, block.rows) * block.columns + back(place.second, block.columns);
  };
  std::vector<float> values(block.size());
  if (pattern.values.empty()) {
    for (float& value : values) value = amax * static_cast<float>(random.uniform() - 0.5) / 2;
    const int64_t place = pattern.place ? at(*pattern.place) : random.below(block.size());
    if (pattern.mark) values[at(pattern.mark->first)] = pattern.mark->second;
    if (pattern.place || std::isfinite(values[place])) values[place] = peak();
  } else {
    const size_t count = pattern.values.size();
    size_t next = pattern.shift.value_or(random.below(INT32_MAX)) % (count + 1);
    for (float& value : values) {
      value = next == count ? peak() : pattern.values[next];
      next = next == count ? 0 : next + 1;
    }
  }
  const int64_t stride = x.shape()[1];
  const bool cuts = x.dtype() != Dtype::f16;  // far quicker than rounding, and as good for noise
  const int shift = x.dtype() == Dtype::bf16 ? 16 : 0;
  for (int64_t i = 0; i < block.rows; ++i) {
    for (int64_t j = 0; j < block.columns; ++j) {
      const float value = values[i * block.columns + j];
      x.set_code((block.row + i) * stride + block.column + j,
                 cuts ? std::bit_cast<uint32_t>(value) >> shift : nearest_code(x.dtype(), value));
    }
  }
  return amax;
}

}  // namespace

std::vector<Region> regions_of(const Blocks& blocks) {
  const int64_t down = blocks.rows / blocks.height;
  const int64_t across = blocks.columns / blocks.width;
  const int64_t height = blocks.rows % blocks.height;
  const int64_t width = blocks.columns % blocks.width;
  std::vector<Region> regions{{blocks.height, blocks.width, 0, 0, down, across},
                              {blocks.height, width, 0, across, down, 1},
                              {height, blocks.width, down, 0, 1, across},
                              {height, width, down, across, 1, 1}};
  std::erase_if(regions, [](const Region& region) {
    return std::min({region.height, region.width, region.down, region.across}) == 0;
  });
  return regions;
}

BlockPatterns cut(const BlockPatterns& patterns, int64_t block_size, int64_t most) {
  const int64_t room = block_size - 1;
  BlockPatterns cuts;
  // The first part of each comes before the second of any.
  for (int64_t first = 0, before = -1; std::ssize(cuts) > before; first += room) {
    before = std::ssize(cuts);
    for (const BlockPattern& pattern : patterns) {
      const int64_t count = std::ssize(pattern.values);
      if (first >= count || std::ssize(cuts) == most) continue;
      // The last part overlaps the one before, so as to be as full.
      const auto end = pattern.values.begin() + std::min(first + room, count);
      cuts.push_back({.amax = pattern.amax,
                      .values = {end - std::min(room, count), end},
                      .scale = pattern.scale,
                      .sign = pattern.sign});
    }
    if (room == 0) break;
  }
  return cuts;
}

void fill_blocks(Case& made, const QuantContract& contract, const Blocks& blocks,
                 const Picker& pick, Random random) {
  Tensor x(contract.in, {blocks.rows, blocks.columns});
  fast::parallel_for(blocks.count(), [&](int64_t block) {
    const BlockPattern pattern = pick(block / blocks.across, block % blocks.across);
    const float amax = fill_block(x, contract, tile_of(blocks, block), pattern, random.fork(block));
    if (contract.is_static) {
      add_scale(made, pattern.scale > 0 ? pattern.scale
                                        : amax / static_cast<float>(largest(contract.out)));
    }
  });
  made.tensors["x"] = x;
}

void add_scale(Case& made, float scale) {
  made.tensors["scale"] = Tensor::copy_of(Dtype::f32, {1}, &scale);
}

}  // namespace fp8check
