#include "ops/quant/contract.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "core/contract.h"
#include "core/recipe_keys.h"
#include "core/tensors.h"

namespace fp8check {

Key recipe_key() {
  Names choices = recipe_names();
  choices.insert(choices.begin(), "any");
  return {.name = "recipe", .choices = choices, .optional = true};
}

std::optional<std::string> declared_recipe(const Case& partial) {
  const auto found = partial.keys.find("recipe");
  if (found == partial.keys.end() || found->second == "any") return std::nullopt;
  return found->second;
}

QuantContract::QuantContract(const Case& complete)
    : in(dtype_key(complete, "x_dtype")),
      out(dtype_key(complete, "out_dtype")),
      source(in),
      scope(complete.kernel == "quant-tensor"  ? Scope::tensor
            : complete.kernel == "quant-token" ? Scope::token
                                               : Scope::group),
      height(scope == Scope::tensor ? 0 : 1),
      is_static(flag_key(complete, "static")),
      scale_dtype(dtype_key(complete, "out_scale_dtype")),
      declared(declared_recipe(complete)),
      divider(declared ? modelled_divider(complete) : nullptr),
      optional_(!complete.optional.empty()) {
  const Keys& keys = complete.keys;
  const bool mx = complete.kernel == "quant-mx";
  powers_only = mx || scale_dtype != Dtype::f32;
  stated_.keys = stated_recipe_keys(complete);
  // By tensor, vllm-cuda has no floor, and so gives a block of zeros the code of NaN.
  const char* const floats =
      scope == Scope::tensor && states("nan_code") ? "vllm-native" : "vllm-cuda";
  usual = declared.value_or(mx ? "mx-floor" : powers_only ? "mx-rceil" : floats);
  if (const Shape x = given_shape(complete, "x").value_or(Shape{}); x.size() == 2) columns_ = x[1];
  if (scope == Scope::group) {
    const std::string& group = keys.at("group");
    const char* end = group.data() + group.size();
    const char* rest = std::from_chars(group.data(), end, width).ptr;
    if ((rest != end && *rest != 'x') || width < 1 || width > INT32_MAX) {
      throw Error(fmt::format("group={} must be a whole number under 2^31", group));
    }
    if (complete.kernel == "quant-block") height = width;
    const std::string& name = keys.at("out_scale_layout");
    layout = parse_layout(name);
    if ((layout == Layout::packed_ue8m0) != (scale_dtype == Dtype::int32)) {
      throw Error("out_scale is int32 with out_scale_layout=packed-ue8m0, and only then");
    }
    if (needs_e8m0(layout) && scale_dtype == Dtype::f32) {
      throw Error(fmt::format("out_scale_layout={} holds e8m0 scales, not f32", name));
    }
  }
  if (keys.contains("scale_ub"))
    amax_limit = static_cast<float>(number_key(complete, "scale_ub").value_or(INFINITY));
  if (is_static && powers_only) throw Error("a static scale is f32");
  if (!declared && states("floor_on") && !states("floor")) {
    throw Error("floor_on needs a floor, or a recipe whose floor it moves");
  }
  const Recipe first = with_stated_keys(stated_, find_recipe(usual, scope), out).front();
  if (const std::string why = objection(first); !why.empty()) {
    throw Error(fmt::format("{}{} {}", stated_.keys.empty() ? "" : "with these keys, ",
                            declared ? "recipe=" + usual : "the recipe", why));
  }
}

std::string QuantContract::objection(const Recipe& recipe) const {
  const bool power = recipe.power != Recipe::Power::none;
  if (powers_only && !power) return "gives f32 scales, but e8m0 holds only powers of two";
  if (is_static && power) return "rounds the scales that it computes, so it takes no static one";
  if (recipe.groups == Recipe::Groups::whole_32 && width != 32) return "takes only group=32";
  if (recipe.groups == Recipe::Groups::whole_32_to_128 && width != 32 && width != 64 &&
      width != 128) {
    return "takes only group=32, 64 or 128";
  }
  return contradiction_in(recipe);
}

bool QuantContract::is_taken_for_this_call(const Recipe& recipe) const {
  if (recipe.when == Recipe::When::short_rows) {
    return columns_ == 32 || columns_ == 64 || columns_ == 128;
  }
  if (recipe.when == Recipe::When::one_group) {
    return height == 1 && columns_ == width && layout == Layout::row_major;
  }
  return is_for_any_shape_of(recipe, source);
}

std::vector<Quantizer> QuantContract::variants_of(const std::string& recipe) const {
  std::vector<Quantizer> variants;
  for (const Recipe& row : with_stated_keys(stated_, find_recipe(recipe, scope), out)) {
    if (!is_taken_for_this_call(row) || !objection(row).empty()) continue;
    variants.emplace_back(row, in, out, amax_limit, scale_dtype != Dtype::f32);
  }
  return variants;
}

std::vector<Quantizer> QuantContract::all() const {
  std::vector<Quantizer> all;
  for (const std::string& name : recipe_names()) {
    for (const Quantizer& variant : variants_of(name)) all.push_back(variant);
  }
  return all;
}

std::vector<Quantizer> QuantContract::allowed() const {
  if (declared) return variants_of(*declared);
  std::vector<Quantizer> open = all();
  std::erase_if(open, [&](const Quantizer& one) { return !needs_no_name(one.recipe()); });
  return open;
}

std::vector<Quantizer> QuantContract::as_judged(const std::vector<Quantizer>& variants) const {
  std::vector<Quantizer> judged;
  for (const Quantizer& variant : variants) {
    for (const Recipe& way : with_exact_divisions(variant.recipe(), divider))
      judged.push_back(variant.with(way));
  }
  return judged;
}

bool QuantContract::needs_no_name(const Recipe& recipe) const {
  // Under a static scale, F is nothing but the limit of the clamp.
  if (is_static && states("fp8_max") && !states("clamp") && !recipe.clamps) return false;
  return !states("floor") || takes_any_floor(recipe);
}

// A floor would take the place of what `zero_scale` asks for.
bool QuantContract::fits_floor() const {
  return !is_static && !states("floor") &&
         (!states("zero_scale") || key_is(stated_, "zero_scale", "used"));
}

QuantContract QuantContract::with_presets_only() const {
  QuantContract plain = *this;
  plain.stated_.keys.clear();
  plain.columns_ = 0;
  return plain;
}

bool QuantContract::needs_whole_groups() const {
  return settles_groups() && !optional_ && !promises_partial_groups();
}

bool QuantContract::promises_partial_groups() const {
  return height != 1 || width == 0 ||
         (settles_groups() && variants_of(usual).front().recipe().groups == Recipe::Groups::any);
}

TensorDeclaration static_scale(const Case& complete, KeyValue only_if) {
  TensorDeclaration scale = single_element(complete, "scale", {Dtype::f32});
  scale.only_if = std::move(only_if);
  return scale;
}

void QuantContract::declare_outputs(const Case& complete, Signature& signature) const {
  const Axis rows(signature.dimensions[0].name);
  const Axis columns(signature.dimensions[1].name);
  if (needs_whole_groups()) {
    const std::string cause = states("partial_groups") ? "partial_groups=false" : "recipe=" + usual;
    signature.dimensions[1].demand_multiple(width, fmt::format("{} with group={}", cause, width));
  }
  if (!promises_partial_groups()) signature.dimensions[1].kept_multiple = width;
  signature.tensors.push_back({"out", {out}, {rows, columns}});
  const std::optional<Shape> stored = given_shape(complete, "out_scale");
  if (is_static && !stored) return;
  TensorDeclaration scales{
      .name = "out_scale",
      .dtypes = {scale_dtype},
      .axes = {1},
      .layout = layout,
      .labels = height > 1 ? Names{"block row", "block column"} : Names{"row", "group"}};
  if (scope == Scope::token) scales.axes = {rows, 1};
  if (scope == Scope::group) scales.axes = {rows / height, columns / width};
  // A file may give a tensor's scale as a scalar, and the tokens' as a vector.
  const Shape x = given_shape(complete, signature.tensors.front().name).value_or(Shape{});
  const int64_t count = scope == Scope::token && !x.empty() ? x.front() : 1;
  if (scope != Scope::group && stored && elements_in(*stored) == count) {
    scales.axes = axes_as_given(complete, "out_scale");
  }
  signature.tensors.push_back(scales);
}

Blocks QuantContract::blocks(const Shape& matrix) const {
  Blocks found{matrix[0], matrix[1], height > 0 ? height : std::max<int64_t>(matrix[0], 1),
               width > 0 ? width : std::max<int64_t>(matrix[1], 1)};
  if (height == 0) found.down = 1;
  if (width == 0) found.across = 1;
  return found;
}

Tensor QuantContract::scales_in(const Case& judged) const {
  if (!judged.tensors.contains("out_scale")) return {};
  const Blocks cut = blocks(judged.tensors.at("out").shape());
  const Tensor scales = unpack(layout, judged.tensors.at("out_scale"), cut.down, cut.across);
  return scales.dtype() == Dtype::uint8 ? scales.view(Dtype::e8m0, scales.shape()) : scales;
}

}  // namespace fp8check
