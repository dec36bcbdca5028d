// Naming what is wrong with a quantizer, by replaying known faults.
#pragma once

#include "judge/diagnosis.h"
#include "ops/quant/fit.h"

namespace fp8check {

// The wrong elements to explain: positions in `out`, and blocks.
struct Symptoms {
  std::vector<int64_t> codes, scales;
  // For a fused kernel, whose `x` is known only roughly: how far off a scale may be, relative to
  // itself, and which elements tell nothing.
  float slack = 0;
  std::function<bool(int64_t)> is_unsure = [](int64_t) { return false; };

  explicit Symptoms(const Verdict& verdict);

  // What the wrong elements hold, given the codes and the unpacked scales.
  [[nodiscard]] std::vector<uint64_t> held_in(const Tensor& out, const Tensor& out_scale) const;
};

// The faults that give these symptoms, under any recipe that the contract allows.
std::vector<Suspect> quantizer_suspects(const QuantSetting& setting, const QuantOutputs& outputs,
                                        const Symptoms& symptoms);

void diagnose_quantizer(const Case& failed, Verdict& verdict);

}  // namespace fp8check
