#include "ops/quant/judge.h"

#include <fmt/format.h>

#include "core/recipe_keys.h"
#include "judge/one_recipe.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// The index of the first code that is NaN or Inf, or else the number of codes.
int64_t first_non_finite(const Tensor& codes) {
  std::array<bool, 256> is_number{};
  for (size_t code = 0; code < is_number.size(); ++code) {
    is_number[code] = std::isfinite(decode(codes.dtype(), code));
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data());
  const auto finite = [&](uint8_t code) { return is_number[code]; };
  return std::find_if_not(bytes, bytes + codes.size(), finite) - bytes;
}

double scale_at(const QuantOutputs& outputs, int64_t index) {
  return outputs.given ? *outputs.given : outputs.scales.value(outputs.blocks.block_of(index));
}

std::string origin_at(const QuantOutputs& outputs, int64_t index) {
  const Dtype out = outputs.codes.dtype();
  const double x = outputs.input(index);
  const double scale = scale_at(outputs, index);
  const bool has_reciprocal =
      std::isfinite(scale) && std::isfinite(1.0F / static_cast<float>(scale));
  const std::string cause =
      !std::isfinite(x) ? fmt::format("because x is {} there", x)
      : !has_reciprocal ? fmt::format("because its block's scale is {:g}", scale)
      : std::abs(x / scale) > largest(out)
          ? fmt::format("because x/scale, {:g}, overflows {}", x / scale, name_of(out))
          : fmt::format("inside the kernel: x is {:g}, and its scale {:g}", x, scale);
  return fmt::format("the first NaN or Inf, out[{},{}], arose {}", index / outputs.blocks.columns,
                     index % outputs.blocks.columns, cause);
}

// A static scale is an input too, and nothing can be divided by zero. Under one, each element
// stands alone.
bool has_finite_inputs(const QuantOutputs& outputs, int64_t index) {
  if (outputs.given) {
    return std::isfinite(outputs.input(index)) && std::isfinite(*outputs.given) &&
           *outputs.given != 0;
  }
  return outputs.is_finite(outputs.blocks.block_of(index));
}

bool has_useless_scale(const QuantOutputs& outputs, int64_t index) {
  return !outputs.given && !std::isnormal(static_cast<float>(scale_at(outputs, index)));
}

Verdict verdict_under(const QuantOutputs& outputs, const RecipeFit& fit) {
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

Verdict passing_verdict(const QuantOutputs& outputs, const RecipeFit& closest,
                        const Names& labels) {
  Verdict verdict = verdict_under(outputs, closest);
  verdict.schedule =
      fmt::format("recipe{} {}", labels.size() == 1 ? "" : "s", fmt::join(labels, ", "));
  if (closest.quantizer.recipe().divider != nullptr) verdict.notes.emplace_back(kDividesByDivFull);
  if (closest.free_codes > 0) {
    verdict.notes.push_back(
        fmt::format("{} codes are not the reference's, where the recipe allows more than one",
                    closest.free_codes));
  }
  return verdict;
}

std::optional<Verdict> under_declared_recipe(const QuantContract& contract,
                                             const QuantOutputs& outputs) {
  const std::vector<RecipeFit> fits = fitting(outputs, contract.as_judged(contract.allowed()));
  if (fits.empty()) return std::nullopt;
  return passing_verdict(outputs, fits.front(), names_of(fits));
}

// Those of `fits` that blocks with NaN or Inf follow too: the named ones, or else the first.
std::vector<FiniteFit> fitting_every_block(const QuantOutputs& outputs,
                                           const std::vector<FiniteFit>& fits, bool is_finite) {
  std::vector<FiniteFit> whole;
  for (const auto& [recipe, free_codes] : fits) {
    if (!whole.empty() && !is_named(recipe->choice)) break;
    if (!whole.empty() && whole.back().recipe->choice.recipe == recipe->choice.recipe) continue;
    if (is_finite) {
      whole.push_back({recipe, free_codes});
      continue;
    }
    const std::vector<RecipeFit> fit = fitting(outputs, {recipe->quantizer});
    if (!fit.empty()) whole.push_back({recipe, fit.front().free_codes});
  }
  return whole;
}

// NaN and Inf may follow another recipe than the finite blocks of the run do.
std::optional<Verdict> under_any_recipe(const QuantContract& contract,
                                        const QuantOutputs& outputs) {
  const std::vector<TriedRecipe> tried = recipes_to_try(contract, outputs.scales);
  const std::vector<FiniteFit> finite_fits = fitting_finite_blocks(outputs, tried);
  bool is_finite = true;
  for (int64_t i = 0; i < outputs.blocks.count(); ++i)
    is_finite = is_finite && outputs.is_finite(i);
  const std::vector<FiniteFit> fits = fitting_every_block(outputs, finite_fits, is_finite);
  if (fits.empty()) return std::nullopt;
  std::vector<RecipeChoice> choices;
  Names labels;
  for (const FiniteFit& fit : fits)
    labels.push_back(label_of(choices.emplace_back(fit.recipe->choice)));
  if (auto failure = finite_input_failure(contract, outputs, choices)) return failure;

  const FiniteFit& best = *std::ranges::min_element(fits, {}, &FiniteFit::free_codes);
  RecipeFit closest(outputs, best.recipe->quantizer, true);
  closest.free_codes = best.free_codes;
  Verdict verdict = passing_verdict(outputs, closest, labels);
  if (is_finite && is_named(choices.front())) verdict.recipes = labels;
  for (const FiniteFit& fit : finite_fits) add_choice(verdict.choices, fit.recipe->choice);
  return verdict;
}

RecipeFit nearest_fit(const QuantContract& contract, const QuantOutputs& outputs) {
  const auto fit_of = [&](const Quantizer& quantizer) {
    RecipeFit fit(outputs, quantizer, true);
    fit.compare_codes(outputs, true);
    return fit;
  };
  RecipeFit fit = fit_of(by_nearness(outputs, likely_quantizers(contract, outputs)).front());
  Recipe other = fit.quantizer.recipe();
  if (!other.div_full || other.approximate > 0 || contract.divider == nullptr) return fit;
  // The two divisions differ in too few codes for a sample to tell them apart.
  other.divider = other.divider == nullptr ? contract.divider : nullptr;
  const RecipeFit second = fit_of(fit.quantizer.with(other));
  return second.wrong_codes.size() < fit.wrong_codes.size() ? second : fit;
}

Verdict under_nearest_recipe(const QuantContract& contract, const QuantOutputs& outputs) {
  const RecipeFit fit = nearest_fit(contract, outputs);
  Verdict verdict = verdict_under(outputs, fit);
  const Recipe& nearest = fit.quantizer.recipe();
  const bool is_fitted = std::ranges::count(contract.variants_of(std::string(nearest.name)),
                                            nearest, &Quantizer::recipe) == 0;
  verdict.notes = {fmt::format(
      "{} finds {} wrong scales and {} wrong codes",
      contract.declared ? "recipe " + *contract.declared
                        : fmt::format("no recipe fits; the nearest, {}{},", nearest.name,
                                      is_fitted ? " with a fitted floor or division" : ""),
      fit.wrong_scales.size(), fit.wrong_codes.size())};
  return verdict;
}

}  // namespace

bool has_non_finite(const Tensor& codes) { return first_non_finite(codes) < codes.size(); }

std::optional<Verdict> finite_input_failure(const QuantContract& contract,
                                            const QuantOutputs& outputs,
                                            const std::vector<RecipeChoice>& choices) {
  const Quantizer usual = contract.variants_of(contract.usual).front();
  // A scale in f16 may round the reference's own floor to zero, and its 0/0 may be declared NaN.
  const bool loses_floor = usual.recipe().scale_in_x_dtype && contract.states("nan_code") &&
                           usual.scaling({}).scale == 0;
  const bool may_lack_guard = contract.states("floor") || loses_floor;
  const bool may_overflow = contract.states("clamp") && !usual.recipe().clamps;
  const Tensor& codes = outputs.codes;
  const double most = largest(codes.dtype());
  Comparison comparison("out", codes);
  std::optional<int64_t> first;
  for (int64_t i = first_non_finite(codes); i < codes.size(); ++i) {
    if (std::isfinite(codes.value(i)) || !has_finite_inputs(outputs, i)) continue;
    if (has_useless_scale(outputs, i) ? may_lack_guard : may_overflow) continue;
    if (!first) first = i;
    const double x = outputs.input(i);
    const double saturated = x == 0 ? x : std::clamp(x / scale_at(outputs, i), -most, most);
    comparison.add(i, {nearest_code(codes.dtype(), saturated)});
  }
  if (!first) return std::nullopt;
  comparison.add_matches(codes.size() + outputs.scales.size() - comparison.wrong());
  Verdict verdict = comparison.verdict(Method::exact);
  const bool unguarded = has_useless_scale(outputs, *first);
  add_fault(verdict, unguarded ? FaultKind::unguarded_amax : FaultKind::no_saturate,
            "finite input gave NaN or Inf, which only a declared recipe or key can allow");
  verdict.notes.push_back(origin_at(outputs, *first));
  Names followed;
  for (const RecipeChoice& choice : choices) {
    if (!followed.empty() && !is_named(choice)) break;
    const std::string label = is_named(choice) ? "recipe=" + choice.recipe : label_of(choice);
    if (std::ranges::count(followed, label) == 0) followed.push_back(label);
  }
  verdict.notes.push_back(fmt::format("this case follows {}", fmt::join(followed, " or ")));
  verdict.suggested_keys = {unguarded ? Keys{{"floor", "none"}} : Keys{{"clamp", "false"}},
                            keys_of(choices.front())};
  return verdict;
}

double quantization_error(const QuantOutputs& outputs) {
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < outputs.x.size(); ++i) {
    const double x = outputs.input(i);
    const double error = outputs.codes.value(i) * scale_at(outputs, i) - x;
    if (!std::isfinite(x)) continue;
    errors += error * error;
    squares += x * x;
  }
  return errors == 0 ? 0 : std::sqrt(errors / squares);
}

Verdict judge_quantizer(const Case& judged) {
  const QuantContract contract(judged);
  const QuantOutputs outputs(contract, judged);
  const std::optional<Verdict> fit = contract.declared ? under_declared_recipe(contract, outputs)
                                                       : under_any_recipe(contract, outputs);
  if (fit && fit->status == Status::fail) return *fit;
  Verdict verdict = fit ? *fit : under_nearest_recipe(contract, outputs);
  if (const int64_t first = first_non_finite(outputs.codes); first < outputs.codes.size()) {
    verdict.notes.push_back(origin_at(outputs, first));
  }
  return verdict;
}

}  // namespace fp8check
