// Inputs on which the bound is tight. docs/attention.md says what each one shows.
#pragma once

#include <string>

#include "ops/attention/draft.h"

namespace fp8check {

struct AttentionProbe {
  std::string kind;
  std::function<void(Draft&, Random)> fill;
};

// Every probe for a draft whose tensors need not exist. A long context takes several of a kind.
std::vector<AttentionProbe> attention_probes(const Draft& outline, bool fp8_logits);

void fill_attention_realistically(Draft& draft, Random random);

}  // namespace fp8check
