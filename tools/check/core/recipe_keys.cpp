#include "core/recipe_keys.h"

#include <fmt/format.h>

#include "core/contract.h"

namespace fp8check {
namespace {

struct RecipeParameter {
  Key key;
  // Sets it, given the position of its value among the choices. None if it is set together with
  // others.
  void (*set)(Recipe&, size_t choice);
  bool with_static_scale = false;  // it matters there too
};

// For a member whose values are in the order of its key's choices.
template <auto kMember>
void set_member(Recipe& recipe, size_t choice) {
  recipe.*kMember = static_cast<std::remove_reference_t<decltype(recipe.*kMember)>>(choice);
}

Key parameter_key(const char* name, Names choices, Names freedoms = {}, bool or_number = false) {
  return {name, std::move(choices), "", or_number, true, std::move(freedoms)};
}

// The last choice of scale_by and of cast_by stands for both of the first two.
const std::vector<RecipeParameter>& recipe_parameters() {
  static const std::vector<RecipeParameter> parameters{
      {parameter_key("floor", {"none"}, {"none"}, true), nullptr},
      {parameter_key("floor_on", {"amax", "scale"}, {"amax", "scale"}), nullptr},
      {parameter_key("fp8_max", {"largest"}, {"largest"}, true), nullptr, true},
      {parameter_key("scale_by", {"divide", "reciprocal", "guarded-inverse", "inverse", "either"},
                     {"divide", "reciprocal", "inverse", "either"}),
       set_member<&Recipe::form>},
      {parameter_key("cast_by", {"divide", "reciprocal", "inverse", "either"},
                     {"divide", "reciprocal", "inverse", "either"}),
       set_member<&Recipe::cast>, true},
      {parameter_key("division_ulps", {"0", "1", "2"}, {"1", "2"}),
       set_member<&Recipe::approximate>, true},
      {parameter_key("clamp", {"false", "true"}, {"false"}), set_member<&Recipe::clamps>, true},
      {parameter_key("nan_amax", {"any", "ignored", "spreads"}, {"ignored", "spreads", "any"}),
       set_member<&Recipe::nan_amax>},
      {parameter_key("nan_code", {"any", "nan", "highest", "lowest", "zero"},
                     {"nan", "highest", "lowest", "zero", "any"}),
       set_member<&Recipe::nan_code>, true},
      {parameter_key("inf_code", {"computed", "any", "nan", "saturated"},
                     {"saturated", "nan", "any"}),
       set_member<&Recipe::inf_code>, true},
      {parameter_key("power_of_two",
                     {"none", "floor", "ceil", "even", "from-1.75", "rceil", "rceil-by-log"},
                     {"rceil", "rceil-by-log"}),
       set_member<&Recipe::power>},
      {parameter_key("inf_scale", {"computed", "largest"}, {"computed", "largest"}),
       set_member<&Recipe::finite_power>},
      {parameter_key("zero_scale",
                     {"used", "becomes-one", "times-zero", "times-one", "least-normal"},
                     {"becomes-one", "times-zero", "times-one", "least-normal"}),
       set_member<&Recipe::least>},
      {parameter_key("scale_precision", {"f32", "input"}, {"f32", "input"}),
       set_member<&Recipe::scale_in_x_dtype>},
      {parameter_key("flush", {"false", "true"}, {"true"}), set_member<&Recipe::flushes>},
      {parameter_key("partial_groups", {"true", "false"}), set_member<&Recipe::groups>}};
  return parameters;
}

bool is_taken(const RecipeParameter& parameter, RecipeUse use) {
  const std::string& name = parameter.key.name;
  if (use == RecipeUse::static_scale) return parameter.with_static_scale;
  if (name == "partial_groups") return use == RecipeUse::quantizer;
  return use != RecipeUse::exact_product ||
         (name != "division_ulps" && name != "clamp" && name != "flush");
}

// Zero for a word.
float stated_number(const Case& partial, const char* key, double least, double most) {
  const std::optional<double> number = number_key(partial, key);
  if (number && (*number < least || *number > most)) {
    throw Error(fmt::format("{}={} is out of range: it must be from {:g} to {:g}", key,
                            partial.keys.at(key), least, most));
  }
  return static_cast<float>(number.value_or(0));
}

void set_numbers(const Case& partial, Dtype out, Recipe& recipe) {
  const Keys& keys = partial.keys;
  if (keys.contains("fp8_max")) {
    recipe.range = stated_number(partial, "fp8_max", 2, largest(out));
    recipe.fnuz_224 = false;
  }
  const float floor = keys.contains("floor") ? stated_number(partial, "floor", 0x1p-149, 1000)
                                             : recipe.amax_floor + recipe.scale_floor;
  const bool on_scale =
      keys.contains("floor_on") ? key_is(partial, "floor_on", "scale") : recipe.scale_floor > 0;
  recipe.amax_floor = on_scale ? 0 : floor;
  recipe.scale_floor = on_scale ? floor : 0;
}

}  // namespace

std::vector<Key> with_recipe_keys(RecipeUse use, std::vector<Key> own) {
  for (const RecipeParameter& parameter : recipe_parameters()) {
    if (!is_taken(parameter, use)) continue;
    Key& key = own.emplace_back(parameter.key);
    const auto is_refused = [use](const std::string& value) {
      return use == RecipeUse::static_scale ? value == "inverse" || value == "either"
                                            : use == RecipeUse::exact_product && value == "any";
    };
    std::erase_if(key.choices, is_refused);
    std::erase_if(key.freedoms, is_refused);
  }
  return own;
}

Keys stated_recipe_keys(const Case& partial) {
  Keys stated;
  for (const RecipeParameter& parameter : recipe_parameters()) {
    const auto found = partial.keys.find(parameter.key.name);
    if (found != partial.keys.end()) stated.insert(*found);
  }
  return stated;
}

std::vector<Recipe> with_stated_keys(const Case& partial, const std::vector<Recipe>& variants,
                                     Dtype out) {
  std::vector<Recipe> changed = variants;
  for (Recipe& recipe : changed) set_numbers(partial, out, recipe);
  for (const auto& [key, set, unused] : recipe_parameters()) {
    const auto stated = partial.keys.find(key.name);
    if (set == nullptr || stated == partial.keys.end()) continue;
    const std::vector<size_t> choices =
        stated->second == "either" ? std::vector<size_t>{0, 1}
                                   : std::vector{find_name(key.name, stated->second, key.choices)};
    std::vector<Recipe> distinct;
    for (Recipe recipe : changed) {
      if (key.name == "scale_by") recipe.either_form = choices.size() > 1;
      for (const size_t choice : choices) {
        set(recipe, choice);
        if (std::ranges::count(distinct, recipe) == 0) distinct.push_back(recipe);
      }
    }
    changed = std::move(distinct);
  }
  // These keys say what becomes of a block with an Inf: its scale, or the code of Inf/Inf.
  const bool fixes_nan = partial.keys.contains("nan_code") && !key_is(partial, "nan_code", "any");
  for (Recipe& recipe : changed) {
    if (partial.keys.contains("inf_scale") || (fixes_nan && recipe.power == Recipe::Power::none))
      recipe.opens_inf = false;
  }
  return changed;
}

const SpecialFunctions* modelled_divider(const Case& contract) {
  return contract.keys.contains("division_ulps") ? nullptr : arch_of(contract).special_functions;
}

std::string contradiction_in(const Recipe& recipe) {
  const bool is_guarded = recipe.form == Recipe::Form::invert;
  if (!is_guarded && recipe.cast != Recipe::Cast::inverse) return "";
  // Both compute F/amax, to which whatever is done to the scale does not apply.
  const char* const clash =
      recipe.scale_floor > 0                   ? "a floor on the scale"
      : recipe.scale_in_x_dtype                ? "scale_precision=input"
      : recipe.least != Recipe::Least::nothing ? "a zero_scale other than 'used'"
      : recipe.power != Recipe::Power::none && !(is_guarded && recipe.power == Recipe::Power::up)
          ? "this power_of_two"
          : nullptr;
  if (clash == nullptr) return "";
  return fmt::format("has {}, which does not go with {}",
                     is_guarded ? "scale_by=guarded-inverse" : "cast_by=inverse", clash);
}

bool is_for_any_shape_of(const Recipe& recipe, Dtype in) {
  return recipe.when == Recipe::When::always ||
         recipe.when == (in == Dtype::bf16 ? Recipe::When::bf16_input : Recipe::When::other_input);
}

std::vector<Quantizer> stated_quantizers(const Case& complete, Scope scope, Dtype out) {
  const std::string& name = complete.keys.at("recipe");
  const Dtype in = dtype_key(complete, "x_dtype");
  std::vector<Quantizer> variants;
  for (const Recipe& recipe : with_stated_keys(complete, find_recipe(name, scope), out)) {
    if (!is_for_any_shape_of(recipe, in)) continue;
    if (const std::string why = contradiction_in(recipe); !why.empty()) {
      throw Error(fmt::format("with these keys, recipe={} {}", name, why));
    }
    variants.emplace_back(recipe, in, out);
  }
  return variants;
}

}  // namespace fp8check
