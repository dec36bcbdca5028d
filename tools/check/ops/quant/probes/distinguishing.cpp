// Searching the patterns for the few that tell two ways of quantizing apart.
#include <set>

#include "ops/quant/probes.h"

namespace fp8check {
namespace {

// What a quantizer makes of a pattern.
class Response {
 public:
  Response(const QuantContract& contract, const Quantizer& quantizer, const BlockPattern& pattern)
      : quantizer_(quantizer),
        pattern_(pattern),
        legal_(contract.is_static ? std::vector{quantizer.given(pattern.scale)}
                                  : quantizer.legal_scalings({pattern.amax.value_or(0)})) {}

  // Whether a kernel that follows this quantizer would fail under the other.
  bool breaks(Response& other) {
    const auto shown = std::ranges::find(other.legal_, legal_.front().scale, &Scaling::scale);
    if (shown == other.legal_.end()) return true;
    if (shown == other.legal_.begin() && codes() == other.codes()) return false;
    for (size_t i = 0; i < pattern_.values.size(); ++i) {
      const LegalCodes legal = other.quantizer_.legal_codes(pattern_.values[i], *shown);
      if (!legal.contains(quantizer_.out(), codes()[i])) return true;
    }
    return false;
  }

 private:
  const std::vector<uint32_t>& codes() {
    while (codes_.size() < pattern_.values.size()) {
      codes_.push_back(quantizer_.code(pattern_.values[codes_.size()], legal_.front()));
    }
    return codes_;
  }

  const Quantizer& quantizer_;
  const BlockPattern& pattern_;
  std::vector<Scaling> legal_;
  std::vector<uint32_t> codes_;
};

// One bit for each pair of ways that disagree on `x`.
uint64_t disagreements(Dtype out, float x, float amax, float range) {
  const float divided = amax / range;
  const float multiplied = amax * (1 / range);
  const std::array<double, 10> quotients{x / divided,
                                         x * (1 / divided),
                                         x / multiplied,
                                         x * (1 / multiplied),
                                         x * (range / amax),
                                         x * range / amax,
                                         x / amax * range,
                                         double{x} / divided,
                                         double{x} / multiplied,
                                         double{x} * range / amax};
  const auto code = [&](double y) { return nearest_code(out, y); };
  uint64_t bits = 0;
  const auto add = [&](bool differ) { bits = bits << 1 | (differ ? 1 : 0); };
  const double y = quotients.front();
  const bool clear = code(y * (1 - 0x1p-20)) == code(y * (1 + 0x1p-20));
  if (!clear) {
    std::array<uint32_t, quotients.size()> codes{};
    std::ranges::transform(quotients, codes.begin(), code);
    for (size_t i = 0; i < codes.size(); ++i) {
      for (size_t j = 0; j < i; ++j) add(codes[i] != codes[j]);
    }
  }
  add(clear && code(round_to(Dtype::f16, y)) > code(y));
  add(clear && code(round_to(Dtype::f16, y)) < code(y));
  const float inverted = 1 / (range / amax);
  const bool any = bits != 0;
  for (const bool differ : {divided != multiplied, divided != inverted, multiplied != inverted}) {
    add(any && differ);
  }
  return bits;
}

}  // namespace

BlockPatterns distinguishing_inputs(const QuantContract& contract) {
  std::vector<Quantizer> all = contract.with_presets_only().all();
  std::erase_if(all, [](const Quantizer& quantizer) { return !quantizer.recipe().searched; });
  BlockPatterns pool = exponents(contract);
  pool.resize(std::min<size_t>(pool.size(), 48));
  // A recipe with an F of its own shows in any scale, and only a static one can overflow.
  std::vector<Quantizer> usual = all;
  std::erase_if(usual, [](const Quantizer& quantizer) { return quantizer.recipe().range > 0; });
  extend(pool, contract.is_static ? ties(contract, usual) : magnitudes(contract));
  extend(pool, quotients(contract, usual));
  std::vector<std::pair<size_t, size_t>> alike;
  for (size_t a = 0; a < all.size(); ++a) {
    for (size_t b = 0; b < all.size(); ++b) {
      if (all[a].recipe().name != all[b].recipe().name) alike.emplace_back(a, b);
    }
  }
  BlockPatterns chosen;
  for (const BlockPattern& pattern : pool) {
    std::vector<Response> responses;
    responses.reserve(all.size());
    for (const Quantizer& quantizer : all) responses.emplace_back(contract, quantizer, pattern);
    const auto separated = [&](const auto& pair) {
      return responses[pair.first].breaks(responses[pair.second]);
    };
    if (std::erase_if(alike, separated) > 0) chosen.push_back(pattern);
  }
  return chosen;
}

BlockPatterns hard_quotients(const QuantContract& contract,
                             const std::vector<Quantizer>& quantizers) {
  BlockPatterns chosen;
  std::set<float> ranges;
  for (const Quantizer& quantizer : quantizers) {
    if (quantizer.recipe().power != Recipe::Power::none) continue;
    if (!ranges.insert(quantizer.range()).second) continue;
    std::vector<std::pair<BlockPattern, uint64_t>> pool;
    for (const BlockPattern& pattern : quotients(contract, {quantizer})) {
      auto& [kept, bits] = pool.emplace_back(BlockPattern{pattern.amax, {}, pattern.scale}, 0);
      for (const float x : pattern.values) {
        const uint64_t own =
            disagreements(contract.out, std::abs(x), pattern.amax.value_or(0), quantizer.range());
        if (own != 0) kept.values.insert(kept.values.end(), {x, -x});
        bits |= own;
      }
    }
    for (uint64_t shown = 0;;) {
      const auto news = [&](const auto& entry) { return std::popcount(entry.second & ~shown); };
      const auto best = std::ranges::max_element(pool, {}, news);
      if (news(*best) == 0) break;
      shown |= best->second;
      chosen.push_back(best->first);
    }
  }
  return chosen;
}

}  // namespace fp8check
