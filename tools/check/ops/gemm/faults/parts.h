// What the faults are built from.
#pragma once

#include <fmt/format.h>

#include "ops/gemm/faults.h"

namespace fp8check::gemm_fault {

using enum FaultKind;

// x with this many significant bits, and no limit on its exponent.
inline double with_bits(double x, int bits, bool cut = false) {
  if (!std::isnormal(x)) return x;
  const double step = pow2(exponent_of(x) + 1 - bits);
  return (cut ? std::trunc(x / step) : std::nearbyint(x / step)) * step;
}

inline Needs tested_if(bool tested, Needs needs = 0) { return tested ? needs : kDiagnosisOnly; }

struct FaultList {
  const GemmSite& site;
  const Gemm& gemm = site.gemm;
  Faults<GemmKernel> faults{};

  void add(bool applies, const FaultInfo& fault, const Fault<GemmKernel>::Inject& inject) {
    if (applies) faults.emplace_back(fault, inject);
  }

  // A fault that sets one hook.
  template <class Hook>
  void add(bool applies, const FaultInfo& fault, Hook GemmHooks::*hook,
           const std::type_identity_t<Hook>& value) {
    add(applies, fault, [=](GemmKernel& kernel) { kernel.hooks.*hook = value; });
  }
};

void add_code_faults(FaultList& list);
void add_scale_faults(FaultList& list);

}  // namespace fp8check::gemm_fault
