// The ways in which a GEMM goes wrong. The self-test runs them, and the diagnosis tries them.
#pragma once

#include "faults/fault.h"
#include "ops/gemm/cpu_kernel.h"
#include "ops/gemm/probes/exact.h"

namespace fp8check {

// The fault is a misreading of `a` or its scales, which are no inputs of a kernel that quantizes.
constexpr Needs kInputA = own_need(0);

// What decides which faults can arise. Only the Gemm's shape and contract count.
struct GemmSite {
  const Gemm& gemm;
  ScaleKind scales;
  bool batched = false;
  bool nan_padding = false;     // whether the stored scales go on along K, as NaN
  bool f32_subnormals = false;  // whether the contract says that they are kept
};

// Of two faults that give the same output, the one that shows in fewer other cases comes first.
Faults<GemmKernel> gemm_faults(const GemmSite& site);

// The same for a contract of a GemmOperation, and a shape [B,]M,N,K.
Faults<GemmKernel> gemm_faults(const Case& contract, const Shape& shape);

GemmSite site_of(const Case& contract, const Gemm& gemm, bool batched);

}  // namespace fp8check
