// Right quantizers, each of which takes some of the freedoms that docs/bounds.md lists.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "core/random_data.h"
#include "numerics/format_traits.h"
#include "ops/quant/mutants.h"

namespace fp8check {
namespace {

constexpr int kFiniteCodes = 0x7C;  // those below this are numbers in every FP8 format

struct Freedoms {
  enum class Division : uint8_t { as_written, ieee, reciprocal } division;
  int error;  // of an approximate reciprocal, in ULPs
  bool flushes, overflows, spreads_nan, real_log2;
  uint32_t any_code;
};

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }

Scaling scaling_with(const Freedoms& takes, const QuantCall& call, int64_t block) {
  const Recipe& recipe = call.quantizer.recipe();
  Scaling scaling = call.edited(block, [&](Recipe& own) {
    if (takes.spreads_nan) own.nan_amax = Recipe::NanAmax::spreads;
  });
  if (call.setting.is_static) return scaling;
  if (takes.real_log2 && std::isnormal(scaling.scale)) {
    const float quotient =
        call.edited(block, [](Recipe& own) { own.power = Recipe::Power::none; }).scale;
    const float scale = std::exp2(std::ceil(std::log2(quotient)));
    if (std::isnormal(scale)) scaling = call.quantizer.given(scale);
  }
  if (takes.flushes && std::fpclassify(scaling.scale) == FP_SUBNORMAL) {
    return recipe.least == Recipe::Least::factor_is_zero ? Scaling{0, 0, false}
                                                         : call.quantizer.given(0);
  }
  return scaling;
}

float scaled_with(const Freedoms& takes, const Recipe& recipe, float x, const Scaling& scaling) {
  const float factor = scaling.divides ? 1 / scaling.operand : scaling.operand;
  const bool exact = std::bit_cast<uint32_t>(scaling.operand) << 9 == 0;
  if (takes.division == Freedoms::Division::as_written || exact || !std::isnormal(factor) ||
      !std::isnormal(scaling.operand)) {
    return scaling.apply(x);
  }
  if (takes.division == Freedoms::Division::ieee) {
    return recipe.cast == Recipe::Cast::inverse ? scaling.apply(x) : x / scaling.scale;
  }
  return x * std::bit_cast<float>(std::bit_cast<int32_t>(factor) + takes.error);
}

uint32_t code_with(const Freedoms& takes, const Quantizer& quantizer, float x,
                   const Scaling& scaling) {
  const Recipe& recipe = quantizer.recipe();
  const float y = scaled_with(takes, recipe, takes.flushes ? flushed(x) : x, scaling);
  if (!std::isnan(y)) {
    const float limit = takes.overflows ? INFINITY : quantizer.limit();
    return nearest_code(quantizer.out(), std::clamp(y, -limit, limit));
  }
  if (recipe.nan_code == Recipe::NanCode::unspecified) return takes.any_code;
  return quantizer.nan_code() |
         (recipe.nan_code == Recipe::NanCode::nan ? takes.any_code & 0x80 : 0);
}

// Whether it divides a block of zeros by a scale of zero, and keeps the NaN.
bool makes_nan_of_zeros(const Recipe& recipe) {
  return recipe.nan_code == Recipe::NanCode::nan && recipe.amax_floor + recipe.scale_floor == 0 &&
         recipe.power == Recipe::Power::none && recipe.form != Recipe::Form::invert &&
         recipe.least == Recipe::Least::nothing;
}

}  // namespace

QuantFault random_freedoms(const Quantizer& quantizer, Keys& keys, Random& random) {
  const Recipe& recipe = quantizer.recipe();
  const bool declares = random.below(3) > 0 || makes_nan_of_zeros(recipe);
  if (!declares) keys.erase("recipe");
  const auto maybe = [&](bool allowed) { return random.below(2) == 0 && allowed; };
  const Freedoms takes{
      static_cast<Freedoms::Division>(recipe.approximate > 0 ? random.below(3) : 0),
      random.between(-recipe.approximate, recipe.approximate),
      maybe(recipe.flushes),
      maybe(!recipe.clamps && declares),
      maybe(recipe.nan_amax == Recipe::NanAmax::unspecified),
      maybe(recipe.power == Recipe::Power::up_by_log),
      static_cast<uint32_t>(random.below(declares ? 256 : kFiniteCodes))};
  return {
      "",
      fmt::format("recipe {}, division {} off by {}, flushing {}, overflowing {}, spreading NaN "
                  "{}, libm's log2 {}",
                  recipe.name, static_cast<int>(takes.division), takes.error, takes.flushes,
                  takes.overflows, takes.spreads_nan, takes.real_log2),
      [takes](const QuantCall& call, int64_t block) { return scaling_with(takes, call, block); },
      [takes](const QuantCall& call, int64_t index, const Scaling& scaling) {
        return code_with(takes, call.quantizer, call.data.input(index), scaling);
      }};
}

Case random_quantizer_contract(const std::string& kernel, Random& random) {
  const Arch arch = one_of(random, all_archs());
  const std::vector<Key> keys = find_operation(kernel).keys(arch);
  while (true) {
    Case contract{"", kernel, arch.name, {{"recipe", one_of(random, recipe_names())}}, {}, {}};
    for (const Key& key : keys) {
      if (key.name == "recipe" || random.below(2) == 0) continue;
      contract.keys[key.name] = key.name == "scale_ub" ? "37.5" : one_of(random, key.choices);
    }
    try {
      return with_complete_contract(contract);
    } catch (const Error&) {
      continue;  // these keys rule each other out
    }
  }
}

std::string random_shape(const QuantContract* setting, Random& random) {
  const bool is_long = random.below(16) == 0;
  const int most_rows = is_long ? 2 : setting != nullptr && setting->height > 1 ? 150 : 20;
  int64_t columns = random.between(1, is_long ? 5000 : 300);
  if (setting != nullptr && setting->needs_whole_groups())
    columns = round_up(columns, setting->width);
  return fmt::format("{}x{}", random.between(1, most_rows), columns);
}

Specimen legal_quantizer(const std::string& kernel, Random random) {
  const Case contract = random_quantizer_contract(kernel, random);
  const QuantContract setting(contract);
  const Quantizer quantizer = one_of(random, setting.allowed());
  Target target{.arch = contract.arch, .keys = contract.keys};
  const QuantFault freedoms = random_freedoms(quantizer, target.keys, random);
  target.shapes = {random_shape(&setting, random)};
  return {"", freedoms.how, target.request(kernel),
          [quantizer, freedoms](Case& filled) { run_quantizer(filled, quantizer, freedoms); }};
}

}  // namespace fp8check
