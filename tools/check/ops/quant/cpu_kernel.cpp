#include "ops/quant/cpu_kernel.h"

#include "fast/quantizer.h"

namespace fp8check {

Scaling QuantCall::scaling(int64_t block) const {
  return data.given ? quantizer.given(*data.given) : quantizer.scaling(data.amaxes[block]);
}

float QuantCall::floored(int64_t block) const {
  const Amax amax = data.amaxes[block];
  if (amax.nan && quantizer.recipe().nan_amax == Recipe::NanAmax::spreads) return NAN;
  return std::max(std::min(amax.value, data.amax_limit), quantizer.recipe().amax_floor);
}

Scaling QuantCall::edited(int64_t block, const std::function<void(Recipe&)>& edit) const {
  Recipe recipe = quantizer.recipe();
  edit(recipe);
  return QuantCall{data, quantizer.with(recipe)}.scaling(block);
}

Scaling QuantCall::unrounded(int64_t block) const {
  return edited(block, [](Recipe& recipe) { recipe.power = Recipe::Power::none; });
}

Tensor QuantCall::right_scales() const {
  return scale_matrix([this](int64_t block) { return scaling(block).scale; });
}

Tensor QuantCall::scale_matrix(const std::function<float(int64_t)>& scale) const {
  Tensor matrix(data.scales.dtype(), data.scales.shape());
  for (int64_t block = 0; block < matrix.size(); ++block) {
    matrix.set_code(block, scale_code(matrix.dtype(), scale(block)));
  }
  return matrix;
}

Operand QuantHooks::quantize(const QuantCall& call) const {
  const QuantOutputs& data = call.data;
  Operand result{{}, {}, data.blocks.height, data.blocks.across};
  std::vector<Scaling> scalings;
  for (int64_t block = 0; block < data.blocks.count(); ++block) {
    result.scales.push_back(scalings.emplace_back(scaling_of(call, block)).scale);
  }
  result.codes = code ? Tensor(call.quantizer.out(), data.x.shape())
                      : fast::cast(data.x, call.quantizer, data.blocks, scalings);
  for (int64_t block = 0; block < data.blocks.count() && code; ++block) {
    data.all_in(block, [&](int64_t index) {
      result.codes.set_code(index, code(call, index, scalings[block]));
      return true;
    });
  }
  return result;
}

void QuantKernel::run(Case& filled) const {
  const QuantContract contract(filled);
  const QuantOutputs data(contract, filled);
  const QuantCall call{data, quantizer};
  const Operand result = hooks.quantize(call);
  filled.tensors.at("out") = result.codes;
  if (contract.is_static) return;
  const Tensor scales =
      hooks.scales ? hooks.scales(call)
                   : call.scale_matrix([&](int64_t block) { return result.scales[block]; });
  const Tensor stored = pack(contract.layout, scales);
  filled.tensors.at("out_scale") = stored.view(contract.scale_dtype, stored.shape());
}

}  // namespace fp8check
