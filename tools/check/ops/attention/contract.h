// The contract keys of attention: see docs/attention.md.
#pragma once

#include "attention/attention.h"
#include "core/operation.h"

namespace fp8check {

// `k` and `v` name the tensors that hold the keys and the values.
std::vector<Key> attention_keys(const Arch& arch, const std::string& k, const std::string& v);

void infer_attention_keys(Case& partial);

// For heads of size `d`. Throws Error.
AttentionContract attention_contract(const Case& from, int64_t d);

// The arch's units for q.k, fastest first, and the one that the contract demands.
struct LogitUnits {
  std::vector<Unit> all;
  std::optional<Unit> demanded;
};

// Throws Error.
LogitUnits logit_units(const Case& contract);

}  // namespace fp8check
