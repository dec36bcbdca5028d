// Finding the recipes that a quantizer's outputs follow, or else the nearest.
#include <atomic>

#include "fast/quantizer.h"
#include "faults/diagnosis.h"
#include "ops/quant/judge.h"

namespace fp8check {
namespace {

// The legal scaling that a block's scale shows, and true; or the expected one, and false.
std::pair<Scaling, bool> shown_scaling(const QuantOutputs& outputs, const Quantizer& quantizer,
                                       int64_t block) {
  const std::vector<Scaling> legal = outputs.given
                                         ? std::vector{quantizer.given(*outputs.given)}
                                         : quantizer.legal_scalings(outputs.amaxes[block]);
  // Of two with the same scale, the later asks less of the codes.
  const auto shown = std::find_if(legal.rbegin(), legal.rend(), [&](const Scaling& scaling) {
    return outputs.has_scale(block, scaling.scale);
  });
  return {shown == legal.rend() ? legal.front() : *shown, shown != legal.rend()};
}

}  // namespace

QuantOutputs::QuantOutputs(const QuantContract& contract, const Case& judged)
    : x(judged.tensors.at("x")),
      codes(judged.tensors.at("out")),
      blocks(contract.blocks(x.shape())),
      amaxes(fast::block_amaxes(x, blocks)),
      in(contract.in),
      amax_limit(contract.amax_limit),
      layout(contract.layout),
      scales(contract.scales_in(judged)) {
  if (contract.is_static) given = static_cast<float>(judged.tensors.at("scale").value(0));
  if (judged.tensors.contains("out_scale")) stored = judged.tensors.at("out_scale");
}

QuantOutputs::QuantOutputs(const Tensor& values, Dtype type, const Blocks& cut,
                           std::optional<float> scale)
    : x(values), blocks(cut), amaxes(fast::block_amaxes(x, blocks)), in(type), given(scale) {}

bool QuantOutputs::has_scale(int64_t block, float scale) const {
  if (stored.size() == 0) return true;
  return same_code(scales.dtype(), scale_code(scales.dtype(), scale), scales.code(block));
}

fast::Tile tile_of(const Blocks& blocks, int64_t block) {
  const int64_t top = block / blocks.across * blocks.height;
  const int64_t left = block % blocks.across * blocks.width;
  return {top, left, std::min(blocks.height, blocks.rows - top),
          std::min(blocks.width, blocks.columns - left)};
}

bool QuantOutputs::all_in(int64_t block, const std::function<bool(int64_t)>& visit) const {
  const fast::Tile tile = tile_of(blocks, block);
  for (int64_t i = tile.row; i < tile.row + tile.rows; ++i) {
    for (int64_t j = tile.column; j < tile.column + tile.columns; ++j) {
      if (!visit(i * blocks.columns + j)) return false;
    }
  }
  return true;
}

uint32_t scale_code(Dtype dtype, float scale) {
  return dtype == Dtype::f32 ? std::bit_cast<uint32_t>(scale) : nearest_code(Dtype::e8m0, scale);
}

RecipeFit::RecipeFit(const QuantOutputs& outputs, const Quantizer& tried, bool to_the_end,
                     bool skips_non_finite)
    : quantizer(tried), only_finite(skips_non_finite) {
  scalings.reserve(outputs.amaxes.size());
  for (int64_t block = 0; block < outputs.blocks.count() && (to_the_end || fits()); ++block) {
    const auto [scaling, legal] = shown_scaling(outputs, quantizer, block);
    if (!legal && (!only_finite || outputs.is_finite(block))) wrong_scales.push_back(block);
    scalings.push_back(scaling);
  }
}

void RecipeFit::compare_codes(const QuantOutputs& outputs, bool to_the_end) {
  const Blocks& blocks = outputs.blocks;
  std::vector<std::vector<int64_t>> wrong(outputs.x.size() == 0 ? 0 : blocks.rows);
  std::atomic<int64_t> others = 0;
  std::atomic<bool> stop = false;
  fast::parallel_for(std::ssize(wrong), [&](int64_t row) {
    if (stop) return;
    std::vector<uint8_t> expected(blocks.columns);
    fast::cast_row(outputs.x, quantizer, blocks, scalings, row, expected.data());
    const auto* got = reinterpret_cast<const uint8_t*>(outputs.codes.data()) + row * blocks.columns;
    if (std::equal(expected.begin(), expected.end(), got)) return;
    for (int64_t j = 0; j < blocks.columns && !stop; ++j) {
      if (got[j] == expected[j]) continue;
      const int64_t index = row * blocks.columns + j;
      const int64_t block = blocks.block_of(index);
      if (only_finite && !outputs.is_finite(block)) {
        j = (j / blocks.width + 1) * blocks.width - 1;
        continue;
      }
      const LegalCodes legal = quantizer.legal_codes(outputs.input(index), scalings[block]);
      if (!legal.contains(quantizer.out(), got[j])) {
        wrong[row].push_back(index);
        if (!to_the_end) stop = true;
      } else if (ulp_distance(quantizer.out(), got[j], legal.expected) > 0) {
        ++others;
      }
    }
  });
  free_codes = others;
  for (const auto& row : wrong) wrong_codes.insert(wrong_codes.end(), row.begin(), row.end());
}

std::vector<RecipeFit> fitting(const QuantOutputs& outputs,
                               const std::vector<Quantizer>& quantizers) {
  std::vector<RecipeFit> fits;
  for (const Quantizer& quantizer : quantizers) {
    if (!fits.empty() && fits.back().quantizer.recipe().name == quantizer.recipe().name) continue;
    RecipeFit fit(outputs, quantizer, false);
    if (fit.fits()) fit.compare_codes(outputs, false);
    if (fit.fits()) fits.push_back(std::move(fit));
  }
  return fits;
}

Names names_of(const std::vector<RecipeFit>& fits) {
  Names names;
  for (const RecipeFit& fit : fits) names.emplace_back(fit.quantizer.recipe().name);
  return names;
}

std::vector<FiniteFit> fitting_finite_blocks(const QuantOutputs& outputs,
                                             const std::vector<TriedRecipe>& tried) {
  float least = outputs.amax_limit;
  for (int64_t block = 0; block < outputs.blocks.count(); ++block) {
    if (outputs.is_finite(block)) least = std::min(least, outputs.amaxes[block].value);
  }
  // Most of them differ only in what these blocks cannot show.
  std::vector<std::pair<Recipe, std::optional<int64_t>>> known;
  const auto free_codes_under = [&](const Quantizer& quantizer) {
    const Recipe part = finite_part_of(
        quantizer, outputs.given ? is_usable(*outputs.given) : is_above_guards(quantizer, least));
    const auto found = std::ranges::find(
        known, part, [](const auto& entry) -> auto& { return entry.first; });
    if (found != known.end()) return found->second;
    RecipeFit fit(outputs, quantizer, false, true);
    if (fit.fits()) fit.compare_codes(outputs, false);
    return known.emplace_back(part, fit.fits() ? std::optional(fit.free_codes) : std::nullopt)
        .second;
  };
  std::vector<FiniteFit> fits;
  for (const TriedRecipe& one : tried) {
    // What keeps to a recipe without its freedoms keeps to it with them, and many share the first.
    Recipe strict = one.quantizer.recipe();
    strict.approximate = 0;
    strict.flushes = false;
    strict.clamps = strict.clamps || one.quantizer.limit() == one.quantizer.range();
    std::optional<int64_t> free_codes = free_codes_under(one.quantizer.with(strict));
    if (!free_codes) free_codes = free_codes_under(one.quantizer);
    if (free_codes) fits.push_back({&one, *free_codes});
  }
  return fits;
}

std::vector<Quantizer> likely_quantizers(const QuantContract& contract,
                                         const QuantOutputs& outputs) {
  std::vector<Quantizer> likely = contract.allowed();
  if (contract.declared) return contract.as_judged(likely);
  // A floor that no scale shows would only hide a missing one.
  std::vector<Quantizer> all;
  for (const auto& [quantizer, choice] : recipes_to_try(contract, outputs.scales)) {
    if (choice.least_floor == choice.most_floor && !choice.all_floored) all.push_back(quantizer);
  }
  const Quantizer nearest = by_nearness(outputs, all).front();
  const auto is_nearest = [&](const Quantizer& one) { return one.recipe() == nearest.recipe(); };
  if (std::ranges::none_of(likely, is_nearest)) likely.push_back(nearest);
  return likely;
}

std::vector<Quantizer> by_nearness(const QuantOutputs& outputs,
                                   const std::vector<Quantizer>& quantizers) {
  if (quantizers.size() == 1 || outputs.amaxes.empty()) return quantizers;
  std::vector<int64_t> blocks = spread(outputs.blocks.count(), 96);
  // Floors show in the least.
  blocks.push_back(std::ranges::min_element(outputs.amaxes, {}, &Amax::value) -
                   outputs.amaxes.begin());
  // Wrong scales, wrong codes, and how much it asks of the elements outside the sample.
  std::vector<std::tuple<int64_t, int64_t, int, size_t>> ranks;
  for (const Quantizer& quantizer : quantizers) {
    const Recipe& recipe = quantizer.recipe();
    const auto is_wrong = [&](int64_t block) {
      return !shown_scaling(outputs, quantizer, block).second;
    };
    ranks.emplace_back(std::ranges::count_if(blocks, is_wrong), 0,
                       (recipe.approximate > 0 ? 0 : 2) +
                           (recipe.nan_code == Recipe::NanCode::unspecified ? 0 : 1),
                       ranks.size());
  }
  const int64_t fewest = std::get<0>(std::ranges::min(ranks));
  for (auto& [scales, codes, strictness, which] : ranks) {
    if (scales > fewest) continue;
    const Quantizer& quantizer = quantizers[which];
    for (const int64_t i : spread(outputs.x.size(), 256)) {
      const Scaling scaling = shown_scaling(outputs, quantizer, outputs.blocks.block_of(i)).first;
      const uint64_t got = outputs.codes.code(i);
      const bool right =
          got == quantizer.code(outputs.input(i), scaling) ||
          quantizer.legal_codes(outputs.input(i), scaling).contains(quantizer.out(), got);
      codes += right ? 0 : 1;
    }
  }
  std::ranges::sort(ranks);
  std::vector<Quantizer> ranked;
  for (const auto& rank : ranks) ranked.push_back(quantizers[std::get<3>(rank)]);
  return ranked;
}

void compare_code(Comparison& comparison, int64_t index, Dtype dtype, uint64_t got,
                  const LegalCodes& legal) {
  if (legal.contains(dtype, got)) return comparison.add(index, {static_cast<uint32_t>(got)});
  const AllowedCodes allowed{legal.expected, legal.low, legal.high, legal.nan};
  comparison.add(index, allowed);
  if (allowed.contains(dtype, got)) comparison.reject(index, allowed);  // a zero of the wrong sign
}

}  // namespace fp8check
