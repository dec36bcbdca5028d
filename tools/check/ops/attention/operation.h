// What `attention` and `paged-attention` share. They differ only in where keys and values lie.
#pragma once

#include "attention/attention.h"
#include "core/operation.h"
#include "ops/attention/probes/input_builder.h"

namespace fp8check {

const FaultModel& attention_fault_model();

class AttentionOperation : public Operation {
 public:
  [[nodiscard]] Names dimensions() const override { return {"B", "Sq", "Sk", "Hq", "Hkv", "D"}; }
  void default_lengths(Shape& partial) const override;
  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  void settle_keys(Case& contract) const override;
  void check_keys(const Case& contract) const override;
  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override;
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const override;
  [[nodiscard]] bool needs_wide_halves() const override { return true; }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] const FaultModel& faults() const override { return attention_fault_model(); }
  [[nodiscard]] Names axes(const Case& /*judged*/, const std::string& /*output*/) const override {
    return {"sequence", "row", "head", "column"};
  }
  [[nodiscard]] Shape lengths(const Case& inputs) const override;
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override;
  [[nodiscard]] Shape golden_shape() const override { return {2, 5, 40, 4, 2, 32}; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  // Throws Error if the tensors do not fit together.
  [[nodiscard]] Attention read(const Case& from) const;

  [[nodiscard]] bool is_paged() const { return holder("k") != "k"; }

 protected:
  struct Context {
    Cache k, v;
    std::vector<Sequence> sequences;  // whose `queries` are not set
  };

  // The tensor that holds "k" or "v".
  [[nodiscard]] virtual std::string holder(const std::string& operand) const = 0;

  // The keys and values of `batch` sequences.
  [[nodiscard]] virtual Context read_context(const Case& from, int64_t batch) const = 0;

  // Adds the tensors that read_context() reads. With `poison`, what must not be read is NaN.
  virtual void store_context(const AttentionInputBuilder& builder, const Shape& shape, bool poison,
                             Random random, Case& made) const = 0;

  // Cuts the tensors that read_context() reads, as cropped() has cut the others, if it can.
  virtual bool crop_context(Case& part, const std::string& dimension, int64_t first,
                            int64_t length) const = 0;

  [[nodiscard]] virtual bool has_key_lengths(const Case& contract) const = 0;

  // Throws Error for a shape that no case can have.
  virtual void check_shape(const Case& contract, const Shape& shape) const;

  // Narrows the lengths that probes may take.
  virtual void restrict(const Case& /*contract*/, Supports& /*supports*/) const {}
};

const AttentionOperation& attention_operation_of(const std::string& kernel);

// Throws Error if the tensors do not fit together.
Attention read_attention(const Case& from);

}  // namespace fp8check
