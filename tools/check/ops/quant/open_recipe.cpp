#include "ops/quant/open_recipe.h"

#include <fmt/format.h>

#include <map>

#include "core/recipe_keys.h"

namespace fp8check {
namespace {

// Without what only names it, or says which calls it takes.
Recipe arithmetic_of(const Quantizer& quantizer) {
  Recipe recipe = quantizer.recipe();
  recipe.name = "";
  recipe.scope = Scope::group;
  recipe.evidence = Evidence::published;
  recipe.range = quantizer.range();
  recipe.fnuz_224 = recipe.either_form = recipe.div_full = recipe.searched = false;
  recipe.groups = Recipe::Groups::any;
  recipe.when = Recipe::When::always;
  return recipe;
}

Quantizer with_floor(const Quantizer& quantizer, float on_amax, float on_scale) {
  Recipe recipe = quantizer.recipe();
  recipe.amax_floor = on_amax;
  recipe.scale_floor = on_scale;
  recipe.least = Recipe::Least::nothing;
  return quantizer.with(recipe);
}

// Whether a block of zeros can be divided by its scale.
bool guards_zeros(const Quantizer& quantizer) {
  const Scaling scaling = quantizer.scaling({});
  return scaling.scale > 0 && scaling.apply(0) == 0;
}

// The recipe with each way to divide that the contract leaves open, and the keys of each.
std::vector<TriedRecipe> with_each_division(const QuantContract& contract, const Quantizer& named) {
  const Recipe& preset = named.recipe();
  const bool fits_scale =
      !contract.states("scale_by") && !contract.is_static && preset.form != Recipe::Form::invert &&
      (preset.power == Recipe::Power::none || preset.power >= Recipe::Power::up);
  const bool fits_cast = !contract.states("cast_by") && preset.cast != Recipe::Cast::inverse &&
                         preset.power == Recipe::Power::none;
  const bool fits_place = contract.states("floor") && !contract.states("floor_on") &&
                          preset.amax_floor + preset.scale_floor > 0 && !contract.is_static;
  std::vector<TriedRecipe> all{{named, {std::string(preset.name)}}};
  const auto vary = [&](const char* key, const char* first, const char* second, auto set) {
    std::vector<TriedRecipe> varied;
    for (const TriedRecipe& one : all) {
      for (const bool is_second : {false, true}) {
        Recipe recipe = one.quantizer.recipe();
        set(recipe, is_second);
        if (!contradiction_in(recipe).empty()) continue;
        std::string& keys =
            varied.emplace_back(TriedRecipe{named.with(recipe), one.choice}).choice.fitted;
        keys.append(keys.empty() ? "" : " ")
            .append(key)
            .append("=")
            .append(is_second ? second : first);
      }
    }
    all = std::move(varied);
  };
  if (fits_place) {
    vary("floor_on", "amax", "scale", [](Recipe& recipe, bool on_scale) {
      if (on_scale != (recipe.scale_floor > 0)) std::swap(recipe.amax_floor, recipe.scale_floor);
    });
  }
  if (fits_scale) {
    vary("scale_by", "divide", "reciprocal", [](Recipe& recipe, bool multiplies) {
      recipe.form = multiplies ? Recipe::Form::multiply : Recipe::Form::divide;
    });
  }
  if (fits_cast) {
    vary("cast_by", "divide", "reciprocal", [](Recipe& recipe, bool multiplies) {
      recipe.cast = multiplies ? Recipe::Cast::reciprocal : Recipe::Cast::divide;
    });
  }
  return all;
}

// Gives a recipe the floors that a kernel's scales allow.
class FloorFitter {
 public:
  explicit FloorFitter(const Tensor& scales) : least_(least_scale_in(scales)) {
    for (int64_t i = 0; i < scales.size() && is_only_scale_; ++i) {
      is_only_scale_ = scales.value(i) == least_;
    }
  }

  // First with a floor that lies under every block, and then with one that gives the least scale.
  void add(const TriedRecipe& plain, std::vector<TriedRecipe>& tried) {
    const float most = with_floor(plain.quantizer, kMostFittedFloor, 0).scaling({}).scale;
    if (!(least_ > 0 && most > 0)) return;
    tried.push_back({with_floor(plain.quantizer, 0x1p-149F, 0), plain.choice});
    tried.back().choice.most_floor = std::min(least_, most);
    if (least_ > most) return;
    const std::optional<TriedRecipe>& found = floor_for(plain.quantizer);
    if (!found) return;
    const Recipe& floors = found->quantizer.recipe();
    TriedRecipe shown{with_floor(plain.quantizer, floors.amax_floor, floors.scale_floor),
                      plain.choice};
    shown.choice.least_floor = shown.choice.most_floor = least_;
    shown.choice.floor = found->choice.floor;
    shown.choice.all_floored = is_only_scale_;
    if (guards_zeros(shown.quantizer)) tried.push_back(shown);
  }

 private:
  const std::optional<TriedRecipe>& floor_for(const Quantizer& quantizer) {
    const Recipe& recipe = quantizer.recipe();
    const auto [place, is_new] =
        floors_.try_emplace({quantizer.range(), recipe.form, recipe.power, recipe.scale_in_x_dtype,
                             recipe.cast == Recipe::Cast::inverse});
    if (is_new) place->second = with_floor_giving(quantizer, least_);
    return place->second;
  }

  float least_;
  bool is_only_scale_ = true;
  // By all that decides the scale of a block of zeros, and where a floor may lie.
  std::map<std::tuple<float, Recipe::Form, Recipe::Power, bool, bool>, std::optional<TriedRecipe>>
      floors_;
};

}  // namespace

std::vector<TriedRecipe> recipes_to_try(const QuantContract& contract, const Tensor& scales) {
  const std::vector<Quantizer> named = contract.allowed();
  std::vector<TriedRecipe> tried;
  for (const Quantizer& quantizer : named) {
    tried.push_back({quantizer, {contract.declared ? "" : std::string(quantizer.recipe().name)}});
  }
  if (contract.declared) return tried;

  // Every case of a run must get the same list, whatever its shape.
  std::vector<Recipe> seen;
  const auto is_new = [&](const Quantizer& quantizer) {
    const Recipe arithmetic = arithmetic_of(quantizer);
    if (std::ranges::find(seen, arithmetic) != seen.end()) return false;
    seen.push_back(arithmetic);
    return true;
  };
  std::vector<TriedRecipe> varied;
  for (const Quantizer& quantizer : named) {
    if (!is_for_any_shape_of(quantizer.recipe(), contract.source) || !is_new(quantizer)) continue;
    std::ranges::move(with_each_division(contract, quantizer), std::back_inserter(varied));
  }
  for (const TriedRecipe& one : varied) {
    if (is_new(one.quantizer)) tried.push_back(one);
  }
  if (!contract.fits_floor()) return tried;
  FloorFitter floors(scales);
  seen.clear();
  for (const TriedRecipe& one : varied) {
    if (!contract.takes_any_floor(one.quantizer.recipe())) continue;
    if (is_new(with_floor(one.quantizer, 0, 0))) floors.add(one, tried);
  }
  return tried;
}

void add_choice(std::vector<RecipeChoice>& choices, RecipeChoice choice) {
  const auto is_same = [&](const RecipeChoice& other) {
    return (other.most_floor > 0) == (choice.most_floor > 0) && other.recipe == choice.recipe &&
           other.roundings == choice.roundings && other.fitted == choice.fitted;
  };
  if (std::none_of(choices.rbegin(), choices.rend(), is_same)) choices.push_back(std::move(choice));
}

float least_scale_in(const Tensor& scales) {
  double least = INFINITY;
  for (int64_t i = 0; i < scales.size(); ++i) least = std::min(least, scales.value(i));
  return static_cast<float>(least);
}

// A scale rises with amax, so a floor on one is some floor on the other.
std::optional<TriedRecipe> with_floor_giving(const Quantizer& quantizer, float scale) {
  const double amax = double{scale} * quantizer.range();
  // Many floors give the same power of two.
  const std::vector shares = quantizer.recipe().power == Recipe::Power::none
                                 ? std::vector{1.0, 1 - 0x1p-24, 1 + 0x1p-24}
                                 : std::vector{0.75, 0.5};
  for (int digits = 1; digits <= 9; ++digits) {
    for (const bool on_scale : {false, true}) {
      for (const double share : shares) {
        const std::string text = fmt::format("{:.{}g}", (on_scale ? scale : amax) * share, digits);
        const auto floor = static_cast<float>(std::strtod(text.c_str(), nullptr));
        TriedRecipe found{with_floor(quantizer, on_scale ? 0 : floor, on_scale ? floor : 0), {}};
        if (floor == 0 || found.quantizer.scaling({}).scale != scale ||
            !contradiction_in(found.quantizer.recipe()).empty()) {
          continue;
        }
        found.choice.floor = fmt::format("floor={} floor_on={}", text, on_scale ? "scale" : "amax");
        return found;
      }
    }
  }
  return std::nullopt;
}

bool is_above_guards(const Quantizer& quantizer, float amax) {
  const Recipe& recipe = quantizer.recipe();
  // Under this, a scale or its reciprocal may leave the normal range.
  const float least = recipe.scale_in_x_dtype ? 0x1p-14F : 0x1p-80F;
  return amax > recipe.amax_floor &&
         amax / quantizer.range() / 4 > std::max(recipe.scale_floor, least);
}

Recipe finite_part_of(const Quantizer& quantizer, bool above_guards) {
  Recipe recipe = arithmetic_of(quantizer);
  recipe.nan_amax = Recipe::NanAmax::unspecified;
  recipe.inf_code = Recipe::InfCode::computed;
  recipe.finite_power = false;
  // Then no finite block gives a NaN to cast.
  if (above_guards) {
    recipe.nan_code = Recipe::NanCode::unspecified;
    recipe.amax_floor = recipe.scale_floor = 0;
    recipe.least = Recipe::Least::nothing;
  }
  return recipe;
}

}  // namespace fp8check
