// A quantizer on the CPU, in stages, any of which may take a freedom or go wrong.
#pragma once

#include "ops/quant/judge.h"

namespace fp8check {

// One call of a quantizer, with each stage as its recipe has it.
struct QuantCall {
  const QuantOutputs& data;
  const Quantizer& quantizer;

  [[nodiscard]] Scaling scaling(int64_t block) const;
  // The amax after the recipe's floor and the contract's limit.
  [[nodiscard]] float floored(int64_t block) const;
  // The scaling under a recipe that differs by `edit`.
  [[nodiscard]] Scaling edited(int64_t block, const std::function<void(Recipe&)>& edit) const;
  // The scaling before it is rounded to a power of two.
  [[nodiscard]] Scaling unrounded(int64_t block) const;
  [[nodiscard]] uint32_t code(int64_t index, const Scaling& used) const {
    return quantizer.code(data.input(index), used);
  }
  // The unpacked `out_scale` that holds these scales, and the one that holds the recipe's.
  [[nodiscard]] Tensor scale_matrix(const std::function<float(int64_t)>& scale) const;
  [[nodiscard]] Tensor right_scales() const;
};

// The stages that are not set follow the recipe.
struct QuantHooks {
  std::function<Scaling(const QuantCall&, int64_t block)> scaling{};
  std::function<uint32_t(const QuantCall&, int64_t index, const Scaling&)> code{};
  std::function<Tensor(const QuantCall&)> scales{};  // all of them, as they are read back

  [[nodiscard]] Scaling scaling_of(const QuantCall& call, int64_t block) const {
    return scaling ? scaling(call, block) : call.scaling(block);
  }
  [[nodiscard]] uint32_t code_of(const QuantCall& call, int64_t index, const Scaling& used) const {
    return code ? code(call, index, used) : call.code(index, used);
  }

  // The codes and the scales.
  [[nodiscard]] Operand quantize(const QuantCall& call) const;
};

struct QuantKernel {
  Quantizer quantizer;
  QuantHooks hooks{};

  void run(Case& filled) const;  // for a case of a quantizer
};

}  // namespace fp8check
