#include "ops/quant/faults.h"

#include <algorithm>
#include <cmath>

#include "fast/quantizer.h"
#include "faults/cast_faults.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// A fault in the arithmetic of one element.
template <class Scaled>
QuantFault scaling_by(const char* kind, const std::string& how, Scaled scaled) {
  return {.kind = kind,
          .how = how,
          .code = [scaled](const QuantCall& call, int64_t index, const Scaling& scaling) {
            const float y = scaled(call, index, call.data.input(index), scaling);
            return call.quantizer.code(y, {1, 1, false});
          }};
}

std::vector<QuantFault> element_faults(const QuantContract& setting, const Quantizer& quantizer) {
  const Dtype out = setting.out;
  const Recipe& recipe = quantizer.recipe();
  std::vector<QuantFault> faults;
  for (const CastFault& fault : cast_faults(out)) {
    faults.push_back(
        {.kind = fault.kind,
         .how = fault.how,
         .code = [cast = fault.code](const QuantCall& call, int64_t index, const Scaling& scaling) {
           const float y = scaling.apply(call.data.input(index));
           return std::isnan(y) ? call.quantizer.nan_code() : cast(y, call.quantizer.limit());
         }});
  }
  for (const double value : {double{NAN}, 0.0, 1e9, -1e9}) {
    const uint32_t code = std::isnan(value)
                              ? format_of(out).nan_code
                              : quantizer.code(static_cast<float>(value), {1, 1, false});
    if (recipe.nan_code == Recipe::NanCode::unspecified || code == quantizer.nan_code()) continue;
    faults.push_back({.kind = "nan-miscast",
                      .how = std::isnan(value) ? "NaN is kept"
                             : value == 0      ? "NaN becomes 0"
                             : value > 0       ? "NaN becomes F"
                                               : "NaN becomes -F",
                      .code = [code](const QuantCall& call, int64_t index, const Scaling& scaling) {
                        const float x = call.data.input(index);
                        return std::isnan(scaling.apply(x)) ? code
                                                            : call.quantizer.code(x, scaling);
                      }});
  }
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    if (narrow == setting.in || recipe.scale_in_x_dtype) continue;
    faults.push_back(scaling_by("narrow-intermediate",
                                "x is rounded to " + std::string(name_of(narrow)),
                                [narrow](const auto&, int64_t, float x, const Scaling& scaling) {
                                  return scaling.apply(static_cast<float>(round_to(narrow, x)));
                                }));
  }
  if (setting.is_static || recipe.power != Recipe::Power::none) return faults;
  const auto amax = [](const QuantCall& call, int64_t index) {
    return call.floored(call.data.blocks.block_of(index));
  };
  const float range = quantizer.range();
  faults.push_back(scaling_by("reciprocal-multiply", "it casts x / amax * F",
                              [=](const auto& call, int64_t index, float x, const auto&) {
                                return x / amax(call, index) * range;
                              }));
  faults.push_back(scaling_by("reciprocal-multiply", "it casts x * F / amax",
                              [=](const auto& call, int64_t index, float x, const auto&) {
                                return x * range / amax(call, index);
                              }));
  faults.push_back({.kind = "reciprocal-multiply",
                    .how = "it casts the exact quotient, and not its f32",
                    .code = [out](const QuantCall& call, int64_t index, const Scaling& scaling) {
                      const double y = double{call.data.input(index)} / scaling.scale;
                      const double limit = call.quantizer.limit();
                      return std::isnan(y) ? call.quantizer.nan_code()
                                           : nearest_code(out, std::clamp(y, -limit, limit));
                    }});
  return faults;
}

}  // namespace

Scaling QuantCall::scaling(int64_t block) const {
  return data.given ? quantizer.given(*data.given) : quantizer.scaling(data.amaxes[block]);
}

float QuantCall::floored(int64_t block) const {
  const Amax amax = data.amaxes[block];
  if (amax.nan && quantizer.recipe().nan_amax == Recipe::NanAmax::spreads) return NAN;
  return std::max(std::min(amax.value, setting.amax_limit), quantizer.recipe().amax_floor);
}

Scaling QuantCall::edited(int64_t block, const std::function<void(Recipe&)>& edit) const {
  Recipe recipe = quantizer.recipe();
  edit(recipe);
  return QuantCall{setting, data, {recipe, setting.in, setting.out, setting.amax_limit}}.scaling(
      block);
}

Tensor QuantCall::scale_matrix(const std::function<float(int64_t)>& scale) const {
  Tensor matrix(data.scales.dtype(), data.scales.shape());
  for (int64_t block = 0; block < matrix.size(); ++block) {
    matrix.set_code(block, scale_code(matrix.dtype(), scale(block)));
  }
  return matrix;
}

std::vector<QuantFault> quant_faults(const QuantContract& setting, const Quantizer& quantizer,
                                     const FaultParams& params) {
  std::vector<QuantFault> all = element_faults(setting, quantizer);
  for (const auto& more : {scale_faults(setting, quantizer, params),
                           amax_faults(setting, quantizer, params), placement_faults(setting)}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  return all;
}

void run_quantizer(Case& filled, const Quantizer& quantizer, const QuantFault& fault) {
  const QuantContract setting(filled);
  const QuantOutputs data(setting, filled);
  const QuantCall call{setting, data, quantizer};
  std::vector<Scaling> scalings;
  for (int64_t block = 0; block < data.blocks.count(); ++block) {
    scalings.push_back(fault.scaling_of(call, block));
  }
  Tensor& codes = filled.tensors.at("out");
  if (!fault.code) codes = fast::cast(data.x, quantizer, data.blocks, scalings);
  for (int64_t block = 0; block < data.blocks.count() && fault.code; ++block) {
    data.all_in(block, [&](int64_t index) {
      codes.set_code(index, fault.code(call, index, scalings[block]));
      return true;
    });
  }
  if (setting.is_static) return;
  const Tensor scales =
      fault.scales ? fault.scales(call)
                   : call.scale_matrix([&](int64_t block) { return scalings[block].scale; });
  const Tensor stored = pack(setting.layout, scales);
  filled.tensors.at("out_scale") = stored.view(setting.scale_dtype, stored.shape());
}

}  // namespace fp8check
