// What the scaled GEMMs share. Each one adds its own keys and says how it stores its scales.
#pragma once

#include "gemm.h"
#include "operation.h"
#include "ops/gemm/probes.h"

namespace fp8check {

// The elements under one scale.
struct ScaleBlocks {
  int64_t a_rows, b_rows, k;
  ScaleKind kind;
};

class GemmOperation : public Operation {
 public:
  [[nodiscard]] Names dimensions() const override { return {"M", "N", "K"}; }
  [[nodiscard]] Names inputs() const override { return {"a", "b", "a_scale", "b_scale", "bias"}; }
  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  void check_keys(const Case& contract) const override;
  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override;
  [[nodiscard]] Names stridable(const Case& inputs) const override;
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const override;
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] Shape golden_shape() const override { return {9, 136, 416}; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  [[nodiscard]] virtual ScaleBlocks scale_blocks(const Case& contract) const = 0;

  // A Gemm of this shape under the contract, with zero codes and bias, and scales of one.
  [[nodiscard]] Gemm blank(const Case& contract, const Shape& shape) const;

  // Between a Gemm and a case's input tensors.
  [[nodiscard]] Gemm load(const Case& inputs) const;
  static void store(const Gemm& gemm, Case& inputs);
};

GemmContract gemm_contract(const Case& contract);

}  // namespace fp8check
