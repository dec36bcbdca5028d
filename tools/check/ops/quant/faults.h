// A quantizer in stages, any of which may go wrong. Mutants and diagnoses share these.
#pragma once

#include "ops/quant/fit.h"

namespace fp8check {

// One call of a quantizer, with each stage as its recipe has it.
struct QuantCall {
  const QuantContract& setting;
  const QuantOutputs& data;
  const Quantizer& quantizer;

  [[nodiscard]] Scaling scaling(int64_t block) const;
  // The amax after the recipe's floor and the contract's limit.
  [[nodiscard]] float floored(int64_t block) const;
  // The scaling under a recipe that differs by `edit`.
  [[nodiscard]] Scaling edited(int64_t block, const std::function<void(Recipe&)>& edit) const;
  // The unpacked `out_scale` that holds these scales.
  [[nodiscard]] Tensor scale_matrix(const std::function<float(int64_t)>& scale) const;
};

// The stages that are not set follow the recipe.
struct QuantFault {
  std::string kind, how;
  std::function<Scaling(const QuantCall&, int64_t block)> scaling{};
  std::function<uint32_t(const QuantCall&, int64_t index, const Scaling&)> code{};
  std::function<Tensor(const QuantCall&)> scales{};  // all of them, as they are read back

  [[nodiscard]] Scaling scaling_of(const QuantCall& call, int64_t block) const {
    return scaling ? scaling(call, block) : call.scaling(block);
  }
  [[nodiscard]] uint32_t code_of(const QuantCall& call, int64_t index, const Scaling& used) const {
    return code ? code(call, index, used) : call.quantizer.code(call.data.input(index), used);
  }
};

// The parameters of some faults. A diagnosis reads them off the output.
struct FaultParams {
  int64_t column = 29;             // of a block, which amax misses
  float least_scale = 0x1.4p-49F;  // a floor that is not the recipe's
  float range = 440;               // an F that is not the recipe's
};

// The faults that can arise in a kernel that should follow `quantizer`.
std::vector<QuantFault> quant_faults(const QuantContract& setting, const Quantizer& quantizer,
                                     const FaultParams& params = {});

// The parts of that list: which elements amax is of, how it becomes a scale, and what goes where.
std::vector<QuantFault> amax_faults(const QuantContract& setting, const Quantizer& quantizer,
                                    const FaultParams& params);
std::vector<QuantFault> scale_faults(const QuantContract& setting, const Quantizer& quantizer,
                                     const FaultParams& params);
std::vector<QuantFault> placement_faults(const QuantContract& setting);

// Fills in the outputs of a quantizer's case.
void run_quantizer(Case& filled, const Quantizer& quantizer, const QuantFault& fault);

}  // namespace fp8check
