// Wrong and right quantizers for the self-test, and what the casts and fused kernels share of that.
#pragma once

#include "faults/mutant.h"
#include "faults/trigger.h"
#include "ops/quant/faults.h"

namespace fp8check {

// A contract to test, and the faults that get mutants under it.
struct Target {
  std::string arch;
  Keys keys;
  // Parts of "kind: how". With none in `only`, every fault but those in `except`.
  Names only{}, except{};
  bool gates = false;  // each mutant has gated forms too
  Names shapes{};
  std::string follows{};  // the recipe that the kernel should follow, if none is declared

  [[nodiscard]] Request request(const std::string& kernel) const;
  [[nodiscard]] bool takes(const std::string& kind, const std::string& how) const;
};

// A contract of this quantizer with a recipe declared, and whichever other keys go with it.
Case random_quantizer_contract(const std::string& kernel, Random& random);

// A kernel that takes a random set of the freedoms that its recipe gives. Some keep finite input
// finite, and for them the recipe is taken out of `keys`.
QuantFault random_freedoms(const Quantizer& quantizer, Keys& keys, Random& random);

// A small, and mostly ragged, shape that the contract allows.
std::string random_shape(const QuantContract* setting, Random& random);

std::vector<Specimen> quantizer_mutants(const std::string& kernel);
Specimen legal_quantizer(const std::string& kernel, Random random);

const FaultModel& quant_fault_model();

}  // namespace fp8check
