// The values that probes put in a quantizer's blocks, whatever their shape.
#include <numeric>
#include <set>

#include "ops/quant/probes.h"

namespace fp8check {
namespace {

bool is_power_of_two(double x) { return std::isnormal(x) && x == pow2(exponent_of(x)); }

// A dynamic quantizer's block holds nothing above its amax, so only a static one overflows.
void add_value(const QuantContract& contract, BlockPattern& pattern, float x) {
  if (std::abs(x) <= pattern.amax || (contract.is_static && std::isfinite(x)))
    pattern.values.push_back(x);
}

// Two values, with the signs and the zero that every block should have.
BlockPattern plain(const QuantContract& contract, float amax) {
  return {amax,
          {0, nudged(contract.in, amax * 0.3, 0), -0.0F, -nudged(contract.in, amax * 0.77, 0),
           -nudged(contract.in, amax * 0x1p-20, 0), nudged(contract.in, amax * 0.011, 0)}};
}

// A stride that visits every position once, far from those before it.
int64_t stride_over(int64_t length, double share) {
  auto stride = static_cast<int64_t>(static_cast<double>(length) * share);
  while (std::gcd(stride, length) != 1) ++stride;
  return stride;
}

}  // namespace

float nudged(Dtype dtype, double x, int steps) {
  const int64_t code = int64_t{nearest_code(dtype, x)} + steps;
  const int64_t last = format_of(dtype).largest_code;
  return static_cast<float>(decode(dtype, std::clamp<int64_t>(code, 0, last)));
}

std::vector<double> midpoints(Dtype dtype) {
  std::vector<double> found;
  for (uint32_t code = 0; code <= format_of(dtype).largest_code; ++code) {
    found.push_back(decode(dtype, code) + ulp_at(dtype, decode(dtype, code)) / 2);
  }
  return found;
}

BlockPatterns ties(const QuantContract& contract, const std::vector<Quantizer>& quantizers) {
  std::set<std::pair<float, float>> scalings;  // amax and scale
  for (const Quantizer& quantizer : quantizers) {
    const double range = quantizer.range();
    const double unit =
        pow2(std::min(contract.is_static ? 0 : -3,
                      exponent_of(static_cast<double>(contract.amax_limit) / range)));
    // Just under a power of two, floor mode leaves the most to clamp.
    const float top = nudged(contract.in, 2 * pow2(exponent_of(range)) * unit, -1);
    for (const float amax : {nudged(contract.in, range * unit, 0), top}) {
      const float scale = quantizer.scaling({amax}).scale;
      const bool wanted = amax != top || quantizer.recipe().power == Recipe::Power::floor;
      if (wanted && is_power_of_two(scale)) scalings.emplace(amax, scale);
    }
  }
  BlockPatterns patterns;
  for (const auto& [amax, scale] : scalings) {
    BlockPattern& pattern = patterns.emplace_back(BlockPattern{amax, {}, scale});
    const auto add = [&](float x) {
      for (const float signed_x : {x, -x}) add_value(contract, pattern, signed_x);
    };
    uint32_t code = 0;
    for (const double tie : midpoints(contract.out)) {
      add(nudged(contract.in, decode(contract.out, code++) * scale, 0));
      for (const int steps : {0, -1, 1}) add(nudged(contract.in, tie * scale, steps));
    }
    for (const double x : {0x1p-20 * scale, 1e4 * scale, 1e6 * scale, largest(contract.in)}) {
      add(nudged(contract.in, x, 0));
    }
    // Shuffled, so that any part of the list has all sorts.
    Random random(0);
    for (int64_t i = std::ssize(pattern.values); i > 1; --i) {
      std::swap(pattern.values[i - 1], pattern.values[random.below(i)]);
    }
  }
  return patterns;
}

BlockPatterns quotients(const QuantContract& contract, const std::vector<Quantizer>& quantizers) {
  std::map<float, const Quantizer*> by_range;
  for (const Quantizer& quantizer : quantizers) {
    if (quantizer.recipe().power == Recipe::Power::none) {
      by_range.try_emplace(quantizer.range(), &quantizer);
    }
  }
  // Ties repeat from binade to binade, except among the subnormals.
  const std::vector<double> all = midpoints(contract.out);
  const int64_t binade = int64_t{1} << format_of(contract.out).fraction_bits;
  const std::vector<int> offsets =
      contract.in == Dtype::f32 ? std::vector{0, 1, -1, 8, -8} : std::vector{0};
  const int exponent = std::min(7, exponent_of(contract.amax_limit) - 1);
  BlockPatterns patterns;
  for (int i = 1; i <= 128 && !by_range.empty(); ++i) {
    const float amax = nudged(contract.in, (1 + i * 37 % 128 / 128.0) * pow2(exponent), 0);
    BlockPattern& pattern = patterns.emplace_back(BlockPattern{amax});
    for (const auto& [range, quantizer] : by_range) {
      const float scale = pattern.scale = quantizer->scaling({amax}).scale;
      const int64_t top = std::ranges::lower_bound(all, range) - all.begin();
      for (int64_t j = 0; j < 2 * binade; ++j) {
        const double tie = all[j < binade ? top - 1 - j : j - binade];
        for (const int steps : offsets) {
          add_value(contract, pattern,
                    nudged(contract.in, tie * scale, steps) * ((i + j) % 2 == 0 ? 1.0F : -1.0F));
        }
      }
    }
  }
  return patterns;
}

BlockPatterns magnitudes(const QuantContract& contract) {
  BlockPatterns patterns;
  if (contract.is_static) {
    // The scale is amax / F: about the least normal f32, a dead expert's, and the greatest.
    for (const double size : {6e-36, 1e-20, 1e20, 1e39}) {
      const float amax = nudged(contract.in, size * largest(contract.out) / 448, 0);
      patterns.push_back(plain(contract, std::max(amax, nudged(contract.in, 0, 1))));
    }
    return patterns;
  }
  // Under 1e-36, 448/amax overflows. From 1e-11 to 3e-3, each lies between two floors.
  for (const double size : {0.0, 1e-37, 1e-9, 1e-11, 1e-7, 5e-5, 5e-4, 1.5e-3, 3e-3, 1e-40, 1e-44,
                            2e-36, 4e-36, 1e-33, 1e-20, 1e20, 1e39}) {
    const float amax = nudged(contract.in, size, 0);
    if (std::ranges::count(patterns, amax, &BlockPattern::amax) == 0)
      patterns.push_back(plain(contract, amax));
  }
  if (contract.states("floor")) {
    const Quantizer usual = contract.variants_of(contract.usual).front();
    const double floor = usual.recipe().amax_floor + usual.recipe().scale_floor * usual.range();
    for (const double share : {0.4, 0.98, 1.02, 2.5}) {
      patterns.push_back(plain(contract, nudged(contract.in, floor * share, 0)));
    }
  }
  for (int steps = -1; steps <= 1 && std::isfinite(contract.amax_limit); ++steps) {
    patterns.push_back(plain(contract, nudged(contract.in, contract.amax_limit, steps)));
  }
  patterns.push_back({.amax = 3.0F, .values = {-3, -0.5F, -1.25F}, .sign = -1});
  // A comparison that drops low bits takes the runner-up for amax.
  for (const float sign : {1.0F, -1.0F}) {
    patterns.push_back(
        {.amax = nudged(contract.in, 1.75, 1), .values = std::vector(30, 1.75F * sign)});
  }
  patterns.push_back({.amax = 5.0F, .values = {5}, .sign = 1});
  patterns.push_back({.amax = 0.75F, .values = std::vector<float>(30)});
  return patterns;
}

BlockPatterns exponents(const QuantContract& contract) {
  if (contract.is_static) return {};
  const int least = format_of(contract.in).min_exponent();
  const int most = exponent_of(largest(contract.in));
  // In the first, amax / F is about 2^-10, where an f32 log2 is coarse.
  std::vector<int> order{exponent_of(largest(contract.out)) - 10, 0, least, most};
  for (int p = least + 1; p < most; ++p) order.push_back(p);
  std::sort(order.begin() + 4, order.end(), [](int p, int q) {
    return (p + 128) * 159 % 257 < (q + 128) * 159 % 257;  // any first few are far apart
  });
  constexpr std::array kBoundaries{1.75, 2.0, 1.9375, 1.875};
  constexpr std::array kSteps{1, -1, 0};
  constexpr size_t kEach = kBoundaries.size() * kSteps.size();
  BlockPatterns patterns;
  const auto add = [&](int p, size_t which) {
    const double boundary = kBoundaries[which / kSteps.size()] * pow2(p);
    patterns.push_back(
        plain(contract, nudged(contract.in, boundary, kSteps[which % kSteps.size()])));
  };
  for (size_t i = 0; i < 4 * kEach; ++i) add(order[i / kEach], i % kEach);
  // Each round visits every other binade, so that a short sweep still does.
  for (size_t round = 0; round < kEach; ++round) {
    for (size_t i = 4; i < order.size(); ++i) add(order[i], (5 * round + i) % kEach);
  }
  return patterns;
}

BlockPatterns positions(int64_t height, int64_t width, int64_t most) {
  const int64_t down = stride_over(height, 0.382);
  const int64_t along = stride_over(width, 0.618);
  const int64_t length = std::max(height, width);
  BlockPatterns patterns;
  for (int64_t i = 0; i < std::min(most, 2 * length); ++i) {
    const int64_t step = i % length;
    patterns.push_back({.amax = {},
                        .place = Place{step * down % height, step * along % width},
                        .sign = (step + i / length) % 2 == 0 ? -1.0F : 1.0F});
  }
  return patterns;
}

BlockPatterns marks(int64_t height, int64_t width, int64_t most, float value) {
  BlockPatterns patterns;
  const auto add = [&](const Place& place) {
    // Few recipes disagree on the scale of a power of two.
    const auto amax = static_cast<float>(pow2(static_cast<int>(patterns.size() * 7 % 17) - 8));
    patterns.push_back({.amax = amax, .mark = {{place, value}}});
  };
  for (const BlockPattern& pattern :
       positions(height, width, std::min(most, std::max(height, width)))) {
    add(pattern.place.value_or(Place{}));
    if (patterns.size() == 1 && height * width > 1) add({height - 1, width - 1});
  }
  return patterns;
}

}  // namespace fp8check
