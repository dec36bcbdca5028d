// What `attention` and `paged-attention` share. They differ only in where keys and values lie.
#pragma once

#include "attention/attention.h"
#include "core/plan.h"
#include "ops/attention/contract.h"
#include "ops/attention/probes/input_builder.h"

namespace fp8check {

const FaultModel& attention_fault_model();

class AttentionOperation : public Operation {
 public:
  using Operation::Operation;

  void infer_keys(Case& partial) const override { infer_attention_keys(partial); }
  [[nodiscard]] CaseSize size_of_case(const Case& inputs) const override;
  [[nodiscard]] std::optional<Case> crop(const Case& inputs, const Slice& slice) const override;
  [[nodiscard]] ProbeTable probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  // Of inputs that fit the signature. Throws Error if a length or an index is out of range.
  [[nodiscard]] Attention read(const Case& from) const;

 protected:
  struct Context {
    Cache k, v;
    std::vector<Sequence> sequences;  // whose `queries` are not set
  };

  // The signature with `q` first, and without the tensors that read_context() reads.
  [[nodiscard]] static Signature declare_queries(const Case& contract);

  [[nodiscard]] virtual Context read_context(const Case& from) const = 0;
  // Adds the tensors that read_context() reads. With `poison`, what must not be read is NaN.
  virtual void store_context(const AttentionInputBuilder& builder, const Shape& shape, bool poison,
                             Random random, Case& made) const = 0;

 private:
  [[nodiscard]] Probes probes_at(const Plan& plan, const Shape& shape) const;
};

// As AttentionOperation::read(), for a case of either operation.
Attention read_attention(const Case& from);

}  // namespace fp8check
