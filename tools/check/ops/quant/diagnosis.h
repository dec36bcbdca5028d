// Naming what is wrong with a quantizer, by replaying known faults.
#pragma once

#include "faults/diagnosis.h"
#include "ops/quant/fit.h"

namespace fp8check {

// The wrong elements to explain: positions in `out`, and blocks.
struct Mismatches {
  std::vector<int64_t> codes, scales;
  // For a fused kernel, whose `x` is known only roughly: how far off a scale may be, relative to
  // itself, and which elements tell nothing.
  float slack = 0;
  std::function<bool(int64_t)> is_unsure = [](int64_t) { return false; };

  explicit Mismatches(const Verdict& verdict);

  // What the wrong elements hold, given the codes and the unpacked scales.
  [[nodiscard]] std::vector<uint64_t> held_in(const Tensor& out, const Tensor& out_scale) const;
};

// The faults that give these mismatches, under any recipe that the contract allows.
std::vector<Candidate> quantizer_candidates(const QuantContract& setting,
                                            const QuantOutputs& outputs,
                                            const Mismatches& mismatches);

void diagnose_quantizer(const Case& failed, Verdict& verdict);

}  // namespace fp8check
