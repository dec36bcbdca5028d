// What `attention` and `paged-attention` share. They differ only in where keys and values lie.
#pragma once

#include "attention/attention.h"
#include "core/contract.h"
#include "core/plan.h"
#include "ops/attention/tensors.h"

namespace fp8check {

struct AttentionInputBuilder;
struct AttentionProbe;

// `k` and `v` name the tensors that hold the keys and the values. See docs/attention.md.
std::vector<Key> attention_keys(const Arch& arch, const std::string& k, const std::string& v);

// For queries and keys of size `d`. Throws Error.
AttentionContract attention_contract(const Case& from, int64_t d);

// The arch's units for q.k, fastest first, and the one that the contract demands.
struct LogitUnits {
  std::vector<Unit> all;
  std::optional<Unit> demanded;
};
LogitUnits logit_units(const Case& contract);  // throws Error

const FaultModel& attention_fault_model();

class AttentionOperation : public Operation {
 public:
  using Operation::Operation;

  void infer_keys(Case& partial) const override;
  void check_values(const Case& inputs, CaseSize& size) const override;
  [[nodiscard]] std::optional<Case> crop(const Case& inputs, const Slice& slice) const override;
  void reset_padding(Case& judged) const override;
  [[nodiscard]] ProbeTable probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  friend Attention read_attention(const Case& from);

 protected:
  struct Context {
    Cache k, v;
    std::vector<Sequence> sequences;  // whose `queries` are not set
  };

  // The signature with `q` first, and without the tensors that read_context() reads.
  [[nodiscard]] static Signature declare_queries(const Case& contract);

  // One integer from 0 to `most` for each sequence, or `absent` if the case lacks the tensor.
  // Throws an Error that names the entry at fault, in which `limit` says what `most` is.
  static std::vector<int64_t> read_lengths(const Case& from, const std::string& name,
                                           int64_t absent, int64_t most, std::string_view limit);

  [[nodiscard]] virtual Context read_context(const Case& from) const = 0;
  // Adds the tensors that read_context() reads. With `poison`, what must not be read is NaN.
  virtual void store_context(const AttentionInputBuilder& builder, const Shape& shape, bool poison,
                             Random random, Case& made) const = 0;

 private:
  // The cases of some kinds of probe, for a builder whose tensors need not exist.
  using Kinds = std::vector<AttentionProbe> (*)(const Plan&, const AttentionInputBuilder& outline);
  [[nodiscard]] Probes probes_at(const Plan& plan, Kinds kinds, const Shape& shape) const;
};

// For either operation, of inputs that fit its signature. Throws Error if a length or an index is
// out of range.
Attention read_attention(const Case& from);

}  // namespace fp8check
