// docs/quantizers.md gives the source of each row.
#include "quant/recipe.h"

#include <algorithm>

namespace fp8check {
namespace {

using Form = Recipe::Form;
using Power = Recipe::Power;
using Cast = Recipe::Cast;
using Least = Recipe::Least;
using NanAmax = Recipe::NanAmax;
using NanCode = Recipe::NanCode;
using Groups = Recipe::Groups;
using When = Recipe::When;

std::vector<Recipe> make_recipes() {
  using enum Scope;
  constexpr Evidence kMeasured = Evidence::measured;
  // clang-format off
  return {
      {.name = "vllm-cuda", .fnuz_224 = true, .amax_floor = 1e-10F, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::lowest, .groups = Groups::whole},
      // As in vLLM 0.36.0.
      {.name = "vllm-cuda", .fnuz_224 = true, .amax_floor = 1e-10F, .cast = Cast::reciprocal,
       .nan_amax = NanAmax::ignored, .nan_code = NanCode::lowest, .groups = Groups::whole,
       .searched = false},
      // Its floor of 1/(512 F) on the scale is this floor on amax.
      {.name = "vllm-cuda", .scope = token, .fnuz_224 = true, .amax_floor = 0x1p-9F,
       .nan_amax = NanAmax::ignored, .nan_code = NanCode::highest},
      {.name = "vllm-cuda", .scope = tensor, .fnuz_224 = true, .cast = Cast::reciprocal,
       .nan_amax = NanAmax::ignored, .nan_code = NanCode::highest},
      {.name = "vllm-cuda-ue8m0", .fnuz_224 = true, .scale_floor = 1e-10F,
       .power = Power::up_by_log, .nan_amax = NanAmax::ignored, .nan_code = NanCode::lowest,
       .groups = Groups::whole},
      {.name = "vllm-triton", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 1e-10F,
       .form = Form::multiply, .approximate = 1, .div_full = true, .groups = Groups::whole},
      {.name = "vllm-triton-ue8m0", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 1e-10F,
       .form = Form::multiply, .power = Power::up_by_log, .groups = Groups::whole},
      {.name = "vllm-cuda-fused", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 0x1p-9F,
       .nan_amax = NanAmax::ignored, .nan_code = NanCode::highest, .groups = Groups::whole,
       .searched = false},
      {.name = "vllm-silu-packed", .evidence = kMeasured, .fnuz_224 = true, .either_form = true,
       .scale_floor = 1e-10F, .power = Power::up_by_log, .groups = Groups::whole,
       .searched = false},
      // Inductor's divisions are approximate. A group's amax ignores NaN only on NVIDIA GPUs.
      {.name = "vllm-native", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 0x1p-9F,
       .either_form = true, .approximate = 1, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::nan, .searched = false},
      {.name = "vllm-native", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 0x1p-9F,
       .either_form = true, .approximate = 1, .nan_amax = NanAmax::spreads,
       .nan_code = NanCode::nan, .searched = false},
      {.name = "vllm-native", .scope = token, .evidence = kMeasured, .fnuz_224 = true,
       .amax_floor = 0x1p-9F, .either_form = true, .cast = Cast::reciprocal, .approximate = 1,
       .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan, .searched = false},
      {.name = "vllm-native", .scope = tensor, .evidence = kMeasured, .fnuz_224 = true,
       .amax_floor = 0x1p-9F, .either_form = true, .cast = Cast::reciprocal, .approximate = 1,
       .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan, .searched = false},
      {.name = "vllm-native-ue8m0", .evidence = kMeasured,
       .fnuz_224 = true, .amax_floor = 0x1p-9F, .either_form = true,
       .power = Power::up_by_log, .nan_amax = NanAmax::ignored, .nan_code = NanCode::nan,
       .searched = false},
      {.name = "vllm-native-ue8m0", .fnuz_224 = true, .amax_floor = 0x1p-9F, .either_form = true,
       .power = Power::up_by_log, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan,
       .searched = false},

      // Row-major scales take x * (1/s) and column-major ones x / s, both approximately.
      {.name = "sglang-triton", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 1e-10F,
       .form = Form::multiply, .either_form = true, .cast = Cast::reciprocal, .approximate = 1,
       .div_full = true, .groups = Groups::whole},
      {.name = "sglang-triton-column", .evidence = kMeasured, .fnuz_224 = true,
       .amax_floor = 1e-10F, .form = Form::multiply, .either_form = true, .approximate = 1,
       .div_full = true, .groups = Groups::whole},
      {.name = "sglang-triton-ue8m0", .evidence = kMeasured, .fnuz_224 = true, .amax_floor = 1e-10F,
       .form = Form::multiply, .either_form = true, .power = Power::up_by_log,
       .groups = Groups::whole},
      {.name = "sglang-cuda", .fnuz_224 = true, .amax_floor = 1e-10F, .form = Form::multiply,
       .cast = Cast::inverse, .approximate = 2, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::lowest, .groups = Groups::whole},
      // SGLang 1.0.1 has another group kernel, and sends rows of one group to its token kernel.
      {.name = "sglang-cuda", .fnuz_224 = true, .amax_floor = 1e-10F, .form = Form::multiply,
       .cast = Cast::inverse, .approximate = 2, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::nan, .groups = Groups::whole, .when = When::bf16_input,
       .searched = false},
      {.name = "sglang-cuda", .fnuz_224 = true, .amax_floor = 1e-10F, .form = Form::multiply,
       .cast = Cast::inverse, .approximate = 2, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::highest, .groups = Groups::whole, .when = When::other_input,
       .searched = false},
      {.name = "sglang-cuda", .fnuz_224 = true, .either_form = true,
       .least = Least::factor_is_zero, .cast = Cast::reciprocal, .approximate = 1, .flushes = true,
       .nan_amax = NanAmax::ignored, .nan_code = NanCode::highest, .groups = Groups::whole,
       .when = When::one_group, .searched = false},
      {.name = "sglang-cuda", .fnuz_224 = true, .either_form = true, .cast = Cast::reciprocal,
       .approximate = 1, .flushes = true, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::highest, .groups = Groups::whole, .when = When::one_group,
       .searched = false},
      // SGLang builds its CUDA kernels with fast math, so they may flush subnormals.
      // Large batches guard the reciprocal of a zero scale, and small ones do not.
      {.name = "sglang-cuda", .scope = token, .fnuz_224 = true, .either_form = true,
       .least = Least::factor_is_zero, .cast = Cast::reciprocal, .approximate = 1, .flushes = true,
       .nan_amax = NanAmax::ignored, .nan_code = NanCode::highest},
      {.name = "sglang-cuda", .scope = token, .fnuz_224 = true, .either_form = true,
       .cast = Cast::reciprocal, .approximate = 1, .flushes = true, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::highest},
      {.name = "sglang-cuda-ue8m0", .fnuz_224 = true, .amax_floor = 1e-10F, .form = Form::multiply,
       .power = Power::up, .cast = Cast::reciprocal, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::lowest, .groups = Groups::whole},
      {.name = "sglang-cuda-ue8m0", .fnuz_224 = true, .amax_floor = 1e-10F, .form = Form::multiply,
       .power = Power::up, .cast = Cast::reciprocal, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::nan, .groups = Groups::whole, .when = When::bf16_input,
       .searched = false},
      {.name = "sglang-cuda-ue8m0", .fnuz_224 = true, .amax_floor = 1e-10F, .form = Form::multiply,
       .power = Power::up, .cast = Cast::reciprocal, .nan_amax = NanAmax::ignored,
       .nan_code = NanCode::highest, .groups = Groups::whole, .when = When::other_input,
       .searched = false},
      {.name = "sglang-mxfp8", .evidence = Evidence::assumed, .amax_floor = 1e-10F,
       .form = Form::multiply, .power = Power::up, .finite_power = true, .cast = Cast::reciprocal,
       .groups = Groups::whole_32},

      {.name = "aiter-hip", .amax_floor = 1e-10F, .form = Form::multiply, .cast = Cast::reciprocal,
       .nan_amax = NanAmax::ignored, .groups = Groups::whole_32_to_128},
      {.name = "aiter-hip", .scope = token, .form = Form::multiply, .cast = Cast::reciprocal,
       .approximate = 1, .flushes = true, .nan_amax = NanAmax::ignored},
      // Short tokens go to the group kernel.
      {.name = "aiter-hip", .scope = token, .amax_floor = 1e-10F, .form = Form::multiply,
       .cast = Cast::reciprocal, .nan_amax = NanAmax::ignored, .when = When::short_rows,
       .searched = false},
      {.name = "aiter-hip", .scope = tensor, .form = Form::multiply, .cast = Cast::reciprocal,
       .approximate = 1, .flushes = true, .nan_amax = NanAmax::ignored},
      {.name = "aiter-hip-ue8m0", .amax_floor = 1e-10F, .form = Form::multiply, .power = Power::up,
       .cast = Cast::reciprocal, .nan_amax = NanAmax::ignored, .groups = Groups::whole_32_to_128},
      {.name = "aiter-triton", .scope = token, .evidence = kMeasured, .form = Form::multiply,
       .either_form = true, .cast = Cast::reciprocal, .approximate = 1, .div_full = true,
       .clamps = false, .nan_code = NanCode::nan, .groups = Groups::whole},
      {.name = "aiter-triton-fused", .evidence = kMeasured, .amax_floor = 1e-10F,
       .form = Form::multiply, .either_form = true, .cast = Cast::reciprocal, .approximate = 1,
       .groups = Groups::whole},
      {.name = "aiter-triton-mxfp8", .evidence = kMeasured, .power = Power::from_1_75,
       .finite_power = true, .cast = Cast::reciprocal, .clamps = false, .groups = Groups::whole_32},
      {.name = "aiter-torch", .scope = token, .evidence = kMeasured, .either_form = true,
       .least = Least::scale_is_one, .clamps = false, .nan_amax = NanAmax::spreads,
       .nan_code = NanCode::nan, .groups = Groups::whole},
      {.name = "aiter-torch", .scope = tensor, .evidence = kMeasured, .either_form = true,
       .clamps = false, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan},

      {.name = "deepgemm", .evidence = kMeasured, .amax_floor = 1e-4F, .either_form = true,
       .cast = Cast::reciprocal, .clamps = false, .nan_amax = NanAmax::spreads,
       .nan_code = NanCode::nan},
      {.name = "deepgemm-ue8m0", .evidence = kMeasured, .amax_floor = 1e-4F, .either_form = true,
       .power = Power::up, .finite_power = true, .cast = Cast::reciprocal, .clamps = false,
       .nan_code = NanCode::nan},
      {.name = "deepseek-v3", .evidence = kMeasured, .form = Form::multiply, .either_form = true,
       .approximate = 1, .div_full = true, .clamps = false, .nan_code = NanCode::nan,
       .groups = Groups::whole},
      {.name = "deepseek-v3.1", .evidence = Evidence::assumed, .amax_floor = 1e-4F,
       .form = Form::multiply, .either_form = true, .approximate = 1, .clamps = false,
       .nan_code = NanCode::nan, .groups = Groups::whole},
      {.name = "deepseek-v3.1-ue8m0", .evidence = Evidence::assumed, .amax_floor = 1e-4F,
       .form = Form::multiply, .either_form = true, .power = Power::up_by_log, .clamps = false,
       .nan_code = NanCode::nan, .groups = Groups::whole},

      {.name = "transformer-engine", .form = Form::invert, .cast = Cast::inverse,
       .nan_code = NanCode::nan},
      {.name = "transformer-engine-pow2", .form = Form::invert, .power = Power::up,
       .cast = Cast::inverse, .nan_code = NanCode::nan},
      {.name = "transformer-engine-mxfp8", .form = Form::multiply, .power = Power::up,
       .finite_power = true, .least = Least::factor_is_one, .cast = Cast::reciprocal,
       .groups = Groups::whole_32},

      {.name = "fms-key", .scope = token, .range = 200, .either_form = true, .scale_floor = 1e-5F,
       .scale_in_x_dtype = true, .clamps = false, .nan_amax = NanAmax::spreads,
       .nan_code = NanCode::nan},
      {.name = "fms-value", .scope = token, .range = 100, .either_form = true, .scale_floor = 1e-5F,
       .scale_in_x_dtype = true, .clamps = false, .nan_amax = NanAmax::spreads,
       .nan_code = NanCode::nan},
      {.name = "fms-linear", .scope = token, .either_form = true, .scale_floor = 0x1p-23F,
       .scale_in_x_dtype = true, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan},
      // FMS states x/s, and computes x * (1/s) through torchao 0.11.
      {.name = "fms-linear", .scope = token, .either_form = true, .scale_floor = 0x1p-23F,
       .scale_in_x_dtype = true, .cast = Cast::reciprocal, .nan_amax = NanAmax::spreads,
       .nan_code = NanCode::nan},

      {.name = "torchao-floor", .evidence = kMeasured, .power = Power::floor,
       .least = Least::divisor_is_normal, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan,
       .groups = Groups::whole},
      {.name = "torchao-ceil", .evidence = kMeasured, .power = Power::ceil,
       .least = Least::divisor_is_normal, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan,
       .groups = Groups::whole},
      {.name = "torchao-even", .evidence = kMeasured, .power = Power::even,
       .least = Least::divisor_is_normal, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan,
       .groups = Groups::whole},
      {.name = "torchao-rceil", .evidence = kMeasured, .either_form = true,
       .power = Power::up_by_log, .finite_power = true, .least = Least::factor_is_one,
       .cast = Cast::reciprocal, .nan_amax = NanAmax::spreads, .nan_code = NanCode::nan,
       .groups = Groups::whole},

      // The rounding modes alone, with exact arithmetic down to 2^-127. The first is OCP MX's.
      {.name = "mx-floor", .power = Power::floor},
      {.name = "mx-ceil", .power = Power::ceil},
      {.name = "mx-even", .power = Power::even},
      {.name = "mx-rceil", .power = Power::up, .finite_power = true},
  };
  // clang-format on
}

const std::vector<Recipe>& all_recipes() {
  static const std::vector<Recipe> recipes = make_recipes();
  return recipes;
}

}  // namespace

Names recipe_names() {
  Names names = names_in(all_recipes());
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

std::vector<Recipe> find_recipe(std::string_view name, Scope scope) {
  find_name("recipe", name, recipe_names());
  std::vector<Recipe> rows = all_recipes();
  std::erase_if(rows, [&](const Recipe& row) { return row.name != name; });
  if (std::ranges::count(rows, scope, &Recipe::scope) == 0) scope = rows.front().scope;
  std::vector<Recipe> variants;
  for (Recipe row : rows) {
    if (row.scope != scope) continue;
    variants.push_back(row);
    row.form = row.form == Form::divide ? Form::multiply : Form::divide;
    if (row.either_form) variants.push_back(row);
  }
  return variants;
}

std::vector<Recipe> with_exact_divisions(const Recipe& recipe, const SpecialFunctions* unit) {
  // No kernel that multiplies by F/a has been measured.
  if (!recipe.div_full || unit == nullptr || recipe.cast == Cast::inverse) return {recipe};
  std::vector<Recipe> ways(2, recipe);
  for (Recipe& way : ways) way.approximate = 0;
  ways.back().divider = unit;
  return ways;
}

}  // namespace fp8check
