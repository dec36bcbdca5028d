// What the GEMMs share. Each one adds its own keys, and says which elements share a scale.
#pragma once

#include "core/operation.h"
#include "gemm/gemm.h"
#include "ops/gemm/probes/exact.h"

namespace fp8check {

const FaultModel& gemm_fault_model();

// A block's extent if it spans its whole axis. Rows then share a scale across a batch too.
constexpr int64_t kWhole = int64_t{1} << 40;

// The elements under one scale.
struct ScaleBlocks {
  int64_t a_rows = kWhole, b_rows = kWhole, k = kWhole;
  ScaleKind kind = ScaleKind::none;
};

struct GemmTraits {
  std::string name, summary;
  std::vector<Dtype> operands;  // the default is the arch's e4m3 if that is here, or else the first
  bool scaled = true;
  bool batches = false;  // whether `a` and `b` may have leading dimensions
  bool fast = false;     // the default of `accumulate`, where the unit applies block scales
  int64_t k_multiple = 1;
  std::vector<Shape> model_shapes{};  // for the level `standard`, beside those of every GEMM
  Shape golden_shape{5, 40, 288};
};

class GemmOperation : public Operation {
 public:
  explicit GemmOperation(GemmTraits traits) : traits_(std::move(traits)) {}

  [[nodiscard]] std::string name() const override { return traits_.name; }
  [[nodiscard]] std::string summary() const override { return traits_.summary; }
  [[nodiscard]] Names dimensions() const override;
  [[nodiscard]] size_t optional_dimensions() const override { return traits_.batches ? 1 : 0; }
  [[nodiscard]] Names inputs() const override;
  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  void check_keys(const Case& contract) const override;
  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override;
  [[nodiscard]] Names stridable(const Case& inputs) const override;
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const override;
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] const FaultModel& faults() const override { return gemm_fault_model(); }
  [[nodiscard]] Shape lengths(const Case& inputs) const override;
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override;
  [[nodiscard]] Shape golden_shape() const override { return traits_.golden_shape; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  [[nodiscard]] const GemmTraits& traits() const { return traits_; }
  [[nodiscard]] virtual ScaleBlocks scale_blocks(const Case& /*contract*/) const { return {}; }

  // Throws Error if the contract rules out weights of this shape.
  void check_weights(const Case& contract, int64_t n, int64_t k) const;

  // A Gemm for a shape [B,]M,N,K under the contract, with zero codes and bias, and scales of one.
  // A batch is stacked: the operands have B*M and B*N rows, but the bias has N.
  [[nodiscard]] Gemm blank(const Case& contract, const Shape& shape) const;

  // Makes a case's input tensors of a Gemm that blank() gave for the same shape.
  void store(const Gemm& stacked, const Shape& shape, Case& inputs) const;

  // One Gemm for each matrix of the output, or one empty Gemm if the output is empty.
  [[nodiscard]] std::vector<Gemm> load(const Case& inputs) const;

 private:
  GemmTraits traits_;
};

const GemmOperation& gemm_operation_of(const Case& contract);
GemmContract gemm_contract(const Case& contract);

// For an operation whose key `block` is ROWSxCOLUMNS of `b`, and whose `a` has 1xCOLUMNS.
ScaleBlocks blocks_by_key(const Case& contract, ScaleKind kind);

// Sets `block` to 1xK if it is not set and `b_scale` fits that, but not the default of KxK.
void infer_row_blocks(Case& partial, int64_t k);

}  // namespace fp8check
