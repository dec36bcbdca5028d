// The ways in which a GEMM goes wrong. The self-test runs them, and the diagnosis tries them.
#pragma once

#include <string>

#include "ops/gemm/cpu_kernel.h"
#include "ops/gemm/probes/exact.h"

namespace fp8check {

struct GemmFault {
  enum class Use : uint8_t {
    anywhere,  // it shows in any tile of the output
    whole,     // it needs certain rows or columns
    search     // one more choice of a fault's parameters, which only the diagnosis tries
  };

  std::string kind, how;
  std::function<void(GemmKernel&)> inject;
  Use use = Use::anywhere;
  bool reads_a = false;  // whether it is a misreading of `a` or its scales
};

// What decides which faults can arise. Only the Gemm's shape and contract count.
struct FaultSite {
  const Gemm& gemm;
  ScaleKind scales;
  bool batched = false;
  bool nan_padding = false;     // whether the stored scales go on along K, as NaN
  bool f32_subnormals = false;  // whether the contract says that they are kept
};

// One bit short of a legal unit.
Unit too_narrow_unit();

// Of two faults that give the same output, the one that shows in fewer other cases comes first.
std::vector<GemmFault> gemm_faults(const FaultSite& site);

FaultSite site_of(const Case& contract, const Gemm& gemm, bool batched);

}  // namespace fp8check
