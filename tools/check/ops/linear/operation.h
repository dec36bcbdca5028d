// FMS's bmm and linear. Each case stands for one of a8w8 or a16w16, which is judged in its place.
#pragma once

#include "core/contract.h"
#include "core/plan.h"
#include "ops/gemm/probes.h"
#include "ops/quant/cpu_kernel.h"

namespace fp8check {

inline bool dequantizes(const Case& contract) { return !key_is(contract, "dequantize", "none"); }

// Whether both operands are FP8.
inline bool has_codes(const Case& contract) { return !key_is(contract, "quant", "none"); }

// A tensor of `dtype` with the shape of some FP8 codes, which holds scaled(a code's value, its
// row).
Tensor scaled_codes(const Tensor& codes, Dtype dtype,
                    const std::function<double(double value, int64_t row)>& scaled);

// A case of linear, with the keys that its product has besides.
Case with_product_keys(Case linear);

// The ways in which linear may quantize x, the reference's first.
std::vector<Quantizer> quantizers_of(const Case& linear);

// The contract of the product, with no tensors.
Case product_contract(Case whole);

// The products that a case may stand for, the reference's first. They share its `out`. With
// hooks, they are those of a linear whose quantizer has them.
std::vector<Case> lowered(const Case& whole, const QuantHooks* hooks = nullptr);

struct JudgedProduct {
  Case product;
  Verdict verdict;
};

// The first of those that does not fail, or else the one that the output follows most closely.
JudgedProduct judge_lowered(const Case& judged, const QuantHooks* hooks = nullptr);

ProbeTable bmm_probes(const Plan& plan);
ProbeTable linear_probes(const Plan& plan);

const FaultModel& linear_fault_model();

}  // namespace fp8check
