// The ways in which a quantizer goes wrong. The self-test runs them, and the diagnosis tries them.
#pragma once

#include "faults/fault.h"
#include "ops/quant/cpu_kernel.h"

namespace fp8check {

constexpr Needs kSeveralRows = own_need(0);  // one row can show no misplaced scale
constexpr Needs kRaggedRows = own_need(1);   // rows that end in a partial vector or group

// A fault in the stage that gives a block its scale, and in the one that gives an element its code.
Fault<QuantHooks> scaling_fault(FaultKind kind, const std::string& id,
                                const std::string& description,
                                const decltype(QuantHooks::scaling)& scaling, Needs needs = 0);
Fault<QuantHooks> coding_fault(FaultKind kind, const std::string& id,
                               const std::string& description,
                               const decltype(QuantHooks::code)& code, Needs needs = 0);

// The parameters of some faults. A diagnosis reads them off the output.
struct FaultParams {
  int64_t column = 29;             // of a block, which amax misses
  float least_scale = 0x1.4p-49F;  // a floor that is not the recipe's
  float range = 440;               // an F that is not the recipe's
};

// The faults that can arise in a kernel that should follow `quantizer`.
Faults<QuantHooks> quant_faults(const QuantContract& setting, const Quantizer& quantizer,
                                const FaultParams& params = {});

// The parts of that list: which elements amax is of, how it becomes a scale, and what goes where.
Faults<QuantHooks> amax_faults(const QuantContract& setting, const Quantizer& quantizer,
                               const FaultParams& params);
Faults<QuantHooks> scale_faults(const QuantContract& setting, const Quantizer& quantizer,
                                const FaultParams& params);
Faults<QuantHooks> placement_faults(const QuantContract& setting);

// The few that are tried in a quantizer inside a GEMM or an expert, which shows only in the
// product. They hold for any recipe. Each has the id KIND.quantizer.
Faults<QuantHooks> activation_faults(Dtype out, bool is_static);

}  // namespace fp8check
