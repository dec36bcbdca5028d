#include "ops/quant/motifs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "format_traits.h"

namespace fp8check {
namespace {

bool is_power_of_two(double x) { return std::isnormal(x) && x == pow2(exponent_of(x)); }

// A dynamic quantizer's block holds nothing above its amax, so only a static one overflows.
void add_value(const QuantSetting& setting, Motif& motif, float x) {
  if (std::abs(x) <= motif.amax || (setting.is_static && std::isfinite(x)))
    motif.values.push_back(x);
}

// Two values, with the signs and the zero that every block should have.
Motif plain(const QuantSetting& setting, float amax) {
  return {amax,
          {0, nudged(setting.in, amax * 0.3, 0), -0.0F, -nudged(setting.in, amax * 0.77, 0),
           -nudged(setting.in, amax * 0x1p-20, 0), nudged(setting.in, amax * 0.011, 0)}};
}

Motifs ties_of(const QuantSetting& setting, const std::vector<Quantizer>& quantizers) {
  std::set<std::pair<float, float>> scalings;  // amax and scale
  for (const Quantizer& quantizer : quantizers) {
    const double range = quantizer.range();
    const double unit = pow2(std::min(
        setting.is_static ? 0 : -3, exponent_of(static_cast<double>(setting.amax_limit) / range)));
    // Just under a power of two, floor mode leaves the most to clamp.
    const float top = nudged(setting.in, 2 * pow2(exponent_of(range)) * unit, -1);
    for (const float amax : {nudged(setting.in, range * unit, 0), top}) {
      const float scale = quantizer.scaling({amax}).scale;
      const bool wanted = amax != top || quantizer.recipe().power == Recipe::Power::floor;
      if (wanted && is_power_of_two(scale)) scalings.emplace(amax, scale);
    }
  }
  Motifs motifs;
  for (const auto& [amax, scale] : scalings) {
    Motif& motif = motifs.emplace_back(Motif{amax, {}, scale});
    const auto add = [&](float x) {
      for (const float signed_x : {x, -x}) add_value(setting, motif, signed_x);
    };
    uint32_t code = 0;
    for (const double tie : midpoints(setting.out)) {
      add(nudged(setting.in, decode(setting.out, code++) * scale, 0));
      for (const int steps : {0, -1, 1}) add(nudged(setting.in, tie * scale, steps));
    }
    for (const double x : {0x1p-20 * scale, 1e4 * scale, 1e6 * scale, largest(setting.in)}) {
      add(nudged(setting.in, x, 0));
    }
  }
  return motifs;
}

Motifs quotients_of(const QuantSetting& setting, const std::vector<Quantizer>& quantizers) {
  std::map<float, const Quantizer*> by_range;
  for (const Quantizer& quantizer : quantizers) {
    if (quantizer.recipe().power == Recipe::Power::none) {
      by_range.try_emplace(quantizer.range(), &quantizer);
    }
  }
  // Ties repeat from binade to binade, except among the subnormals.
  const std::vector<double> all = midpoints(setting.out);
  const int64_t binade = int64_t{1} << format_of(setting.out).fraction_bits;
  const std::vector<int> offsets =
      setting.in == Dtype::f32 ? std::vector{0, 1, -1, 8, -8} : std::vector{0};
  const int exponent = std::min(7, exponent_of(setting.amax_limit) - 1);
  Motifs motifs;
  for (int i = 1; i <= 128 && !by_range.empty(); ++i) {
    const float amax = nudged(setting.in, (1 + i * 37 % 128 / 128.0) * pow2(exponent), 0);
    Motif& motif = motifs.emplace_back(Motif{amax});
    for (const auto& [range, quantizer] : by_range) {
      const float scale = motif.scale = quantizer->scaling({amax}).scale;
      const int64_t top = std::ranges::lower_bound(all, range) - all.begin();
      for (int64_t j = 0; j < 2 * binade; ++j) {
        const double tie = all[j < binade ? top - 1 - j : j - binade];
        for (const int steps : offsets) {
          add_value(setting, motif,
                    nudged(setting.in, tie * scale, steps) * ((i + j) % 2 == 0 ? 1.0F : -1.0F));
        }
      }
    }
  }
  return motifs;
}

// What a quantizer makes of a motif.
class Response {
 public:
  Response(const QuantSetting& setting, const Quantizer& quantizer, const Motif& motif)
      : quantizer_(quantizer),
        motif_(motif),
        legal_(setting.is_static ? std::vector{quantizer.given(motif.scale)}
                                 : quantizer.legal_scalings({motif.amax.value_or(0)})) {}

  // Whether a kernel that follows this quantizer would fail under the other.
  bool breaks(Response& other) {
    const auto shown = std::ranges::find(other.legal_, legal_.front().scale, &Scaling::scale);
    if (shown == other.legal_.end()) return true;
    if (shown == other.legal_.begin() && codes() == other.codes()) return false;
    for (size_t i = 0; i < motif_.values.size(); ++i) {
      const LegalCodes legal = other.quantizer_.legal_codes(motif_.values[i], *shown);
      if (!legal.contains(quantizer_.out(), codes()[i])) return true;
    }
    return false;
  }

 private:
  const std::vector<uint32_t>& codes() {
    while (codes_.size() < motif_.values.size()) {
      codes_.push_back(quantizer_.code(motif_.values[codes_.size()], legal_.front()));
    }
    return codes_;
  }

  const Quantizer& quantizer_;
  const Motif& motif_;
  std::vector<Scaling> legal_;
  std::vector<uint32_t> codes_;
};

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

Motifs ties(const QuantSetting& setting) { return ties_of(setting, setting.allowed()); }

Motifs quotients(const QuantSetting& setting) { return quotients_of(setting, setting.allowed()); }

Motifs magnitudes(const QuantSetting& setting) {
  if (setting.is_static) return {};
  Motifs motifs;
  // Under 1e-36, 448/amax overflows. From 1e-11 to 3e-3, each lies between two floors.
  for (const double size : {0.0, 1e-37, 1e-9, 1e-11, 1e-7, 5e-5, 5e-4, 1.5e-3, 3e-3, 1e-40, 1e-44,
                            2e-36, 4e-36, 1e-33, 1e-20, 1e20, 1e39}) {
    const float amax = nudged(setting.in, size, 0);
    if (std::ranges::count(motifs, amax, &Motif::amax) == 0) motifs.push_back(plain(setting, amax));
  }
  return motifs;
}

Motifs exponents(const QuantSetting& setting) {
  if (setting.is_static) return {};
  const int least = format_of(setting.in).min_exponent();
  const int most = exponent_of(largest(setting.in));
  // In the first, amax / F is about 2^-10, where an f32 log2 is coarse.
  std::vector<int> order{exponent_of(largest(setting.out)) - 10, 0, least, most};
  for (int p = least + 1; p < most; ++p) order.push_back(p);
  std::sort(order.begin() + 4, order.end(), [](int p, int q) {
    return (p + 128) * 159 % 257 < (q + 128) * 159 % 257;  // any first few are far apart
  });
  Motifs motifs;
  for (const int p : order) {
    for (const double f : {1.75, 2.0, 1.9375, 1.875}) {
      for (const int steps : {1, -1, 0}) {
        motifs.push_back(plain(setting, nudged(setting.in, f * pow2(p), steps)));
      }
    }
  }
  return motifs;
}

Motifs separators(const QuantSetting& setting) {
  const std::vector<Quantizer> all = setting.all();
  Motifs pool = exponents(setting);
  pool.resize(std::min<size_t>(pool.size(), 48));
  // A recipe with an F of its own shows in any scale, and only a static one can overflow.
  std::vector<Quantizer> usual = all;
  std::erase_if(usual, [](const Quantizer& quantizer) { return quantizer.recipe().range > 0; });
  for (const Motifs& more : {setting.is_static ? ties_of(setting, usual) : magnitudes(setting),
                             quotients_of(setting, usual)}) {
    pool.insert(pool.end(), more.begin(), more.end());
  }
  std::vector<std::pair<size_t, size_t>> alike;
  for (size_t a = 0; a < all.size(); ++a) {
    for (size_t b = 0; b < all.size(); ++b) {
      if (all[a].recipe().name != all[b].recipe().name) alike.emplace_back(a, b);
    }
  }
  Motifs chosen;
  for (const Motif& motif : pool) {
    std::vector<Response> responses;
    responses.reserve(all.size());
    for (const Quantizer& quantizer : all) responses.emplace_back(setting, quantizer, motif);
    const auto separated = [&](const auto& pair) {
      return responses[pair.first].breaks(responses[pair.second]);
    };
    if (std::erase_if(alike, separated) > 0) chosen.push_back(motif);
  }
  return chosen;
}

Motifs positions(int64_t height, int64_t width, int64_t count, std::optional<float> marked) {
  const int64_t down = stride_over(height, 0.382);
  const int64_t along = stride_over(width, 0.618);
  Motifs motifs;
  for (int64_t i = 0; i < std::min(count, std::max(height, width)); ++i) {
    motifs.push_back(
        {.amax = {}, .marked = marked, .place = {{i * down % height, i * along % width}}});
  }
  // The last element comes first, and then the first.
  if (height * width > 1) {
    motifs.insert(motifs.begin() + 1,
                  {.amax = {}, .marked = marked, .place = {{height - 1, width - 1}}});
  }
  return motifs;
}

}  // namespace fp8check
