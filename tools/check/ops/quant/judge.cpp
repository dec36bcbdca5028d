#include "ops/quant/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "ops/quant/fit.h"
#include "ops/quant/non_finite.h"

namespace fp8check {
namespace {

Verdict tallied(const QuantOutputs& outputs, const RecipeFit& fit) {
  const Blocks& blocks = outputs.blocks;
  const Dtype out = fit.quantizer.out();
  Comparison codes("out", outputs.codes);
  fast::parallel_for(outputs.x.size() == 0 ? 0 : blocks.rows, [&](int64_t row) {
    Comparison part = codes.part();
    auto wrong = std::ranges::lower_bound(fit.wrong_codes, row * blocks.columns);
    for (int64_t i = row * blocks.columns; i < (row + 1) * blocks.columns; ++i) {
      const int64_t left = (row + 1) * blocks.columns - i;
      if (part.informative() && (wrong == fit.wrong_codes.end() || *wrong >= i + left)) {
        part.add_matches(left);
        break;
      }
      const auto got = static_cast<uint32_t>(outputs.codes.code(i));
      if (wrong == fit.wrong_codes.end() || *wrong != i) {
        part.informative() ? part.add_matches(1) : part.add(i, {got});
        continue;
      }
      ++wrong;
      compare_code(part, i, out, got,
                   fit.quantizer.legal_codes(outputs.input(i), fit.scalings[blocks.block_of(i)]));
    }
    codes.merge(part);
  });
  Comparison scales("out_scale", outputs.scales);
  for (int64_t i = 0; i < outputs.scales.size(); ++i) {
    const Dtype dtype = outputs.scales.dtype();
    const uint32_t code = scale_code(dtype, fit.scalings[i].scale);
    compare_code(scales, i, dtype, outputs.scales.code(i), {code, code, code, false});
  }
  const Verdict of_scales = scales.verdict(Method::exact);
  Verdict verdict = combine({of_scales, codes.verdict(Method::exact)});
  // Codes that follow a wrong scale would crowd it out.
  if (of_scales.wrong > 0) verdict.worst = of_scales.worst;
  verdict.evidence = name_of(fit.quantizer.recipe().evidence);
  return verdict;
}

bool has_finite_input(const QuantOutputs& outputs) {
  return std::ranges::none_of(outputs.amaxes,
                              [](const Amax& amax) { return amax.nan || std::isinf(amax.value); });
}

Verdict judge_codes(const QuantContract& setting, const QuantOutputs& outputs,
                    const std::vector<RecipeFit>& fits) {
  if (!fits.empty()) {
    const RecipeFit& closest = *std::ranges::min_element(fits, {}, &RecipeFit::free_codes);
    Verdict verdict = tallied(outputs, closest);
    verdict.schedule =
        fmt::format("recipe{} {}", fits.size() == 1 ? "" : "s", fmt::join(names_of(fits), ", "));
    // NaN and Inf are held to a recipe only if it is declared.
    if (!setting.declared && has_finite_input(outputs)) verdict.recipes = names_of(fits);
    if (closest.free_codes > 0) {
      verdict.notes.push_back(
          fmt::format("{} codes are not the reference's, where the recipe allows more than one",
                      closest.free_codes));
    }
    return verdict;
  }

  RecipeFit fit(outputs, by_nearness(outputs, setting.allowed()).front(), true);
  fit.compare_codes(outputs, true);
  Verdict verdict = tallied(outputs, fit);
  verdict.notes = {fmt::format("{} finds {} wrong scales and {} wrong codes",
                               setting.declared ? "recipe " + *setting.declared
                                                : fmt::format("no recipe fits; the nearest, {},",
                                                              fit.quantizer.recipe().name),
                               fit.wrong_scales.size(), fit.wrong_codes.size())};
  return verdict;
}

}  // namespace

Verdict judge_quantizer(const Case& judged) {
  const QuantContract setting(judged);
  const QuantOutputs outputs(setting, judged);
  const std::vector<RecipeFit> fits = fitting(outputs, setting.allowed());
  if (!setting.declared && !fits.empty()) {
    if (auto failure = finite_input_failure(outputs, [&] { return names_of(fits); }))
      return *failure;
  }
  Verdict verdict = judge_codes(setting, outputs, fits);
  const std::string origin = origin_of_non_finite(outputs);
  if (!origin.empty()) verdict.notes.push_back(origin);
  return verdict;
}

}  // namespace fp8check
