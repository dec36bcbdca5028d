// Inputs on which the bound is tight. docs/faults-attention.md says what each one shows.
#pragma once

#include <string>

#include "ops/attention/probes/input_builder.h"

namespace fp8check {

// The lengths that a probe's sequences take, if the contract has any.
enum class Lengths : uint8_t {
  whole,
  nearly_whole,  // so that each sequence shows what the probe is for
  awkward        // each pass moves them on through kAwkwardLengths
};
constexpr int64_t kAwkwardLengths = 5;

struct AttentionProbe {
  std::string kind;
  std::function<void(AttentionInputBuilder&, Random)> fill;
  int64_t passes = 1;  // a long context, or a shape with few rows, takes several cases
  Lengths lengths = Lengths::nearly_whole;
};
using AttentionProbes = std::vector<AttentionProbe>;

constexpr int kOff = -64;  // a logit whose weight is as good as none

// For a builder whose tensors need not exist.
AttentionProbes operand_probes(const AttentionInputBuilder& outline, Dtype q, Dtype k, bool ragged,
                               bool nan);
AttentionProbes softmax_probes(const AttentionInputBuilder& outline, bool fp8_logits);
AttentionProbes sum_probes(const AttentionInputBuilder& outline);

void fill_attention_realistically(AttentionInputBuilder& builder, Random random);

}  // namespace fp8check
