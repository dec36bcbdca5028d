// Naming what is wrong with a quantizer or a cast, by replaying known faults.
#pragma once

#include "ops/quant/fit.h"

namespace fp8check {

// The FP8 format that differs only in being fnuz or not; any other format itself.
Dtype sibling_of(Dtype dtype);

struct CastFault {
  std::string name;
  // The code for `x` when the right cast would clamp it to +-`limit`, which may be Inf.
  std::function<uint32_t(Dtype out, double x, double limit)> code;
};

const std::vector<CastFault>& cast_faults();

// Whether a fault that gives the code `faulty` is in keeping with the code that a kernel gave.
bool accounts_for(Dtype out, const LegalCodes& legal, uint32_t faulty, uint64_t got);

// The kinds of fault that account for all that is wrong with a completely compared fit.
Names diagnose(const QuantSetting& setting, const QuantOutputs& outputs, const Fit& fit);

}  // namespace fp8check
