// Right and wrong kernels for any operation that is a GEMM underneath. The self-test runs them, and
// the diagnosis tries the wrong ones.
#pragma once

#include <cmath>

#include "faults/model.h"
#include "ops/gemm/cpu_kernel.h"

namespace fp8check {

// The fault is a misreading of `a` or its scales, which are no inputs of a kernel that quantizes.
constexpr Needs kInputA = own_need(0);

// The value, or zero if it is subnormal in this format.
inline double flushed(Dtype dtype, double value) {
  return std::abs(value) < pow2(format_of(dtype).min_exponent()) ? 0 : value;
}

// A unit that is one bit short of a legal one.
inline Unit too_narrow_unit() { return {"12-bit", OneWindow{32, 12, 12, -133}, Evidence::assumed}; }

// What decides which faults can arise. Only the Gemm's shape and contract count.
struct GemmSite {
  const Gemm& gemm;
  ScaleKind scales;
  bool batched = false;
  bool nan_padding = false;     // whether the stored scales go on along K, as NaN
  bool f32_subnormals = false;  // whether the contract says that they are kept
  bool result_scale = false;    // whether there is one
};

// Of two faults that give the same output, the one that shows in fewer other cases comes first.
Faults<GemmKernel> gemm_faults(const GemmSite& site);

// The same for a contract of a GemmOperation, and a shape [B,]M,N,K.
Faults<GemmKernel> gemm_faults(const Case& contract, const Shape& shape);

GemmSite site_of(const Case& contract, const Gemm& gemm, bool batched);

// A right kernel for a complete contract. Its unit is one that the arch may have.
GemmKernel random_gemm_kernel(const Case& contract, Random random);

// The same, drawn from more than GemmKernel can do. It has no request.
CpuKernel random_right_gemm(const Case& contract, Random random);

// A small ragged shape [B,]M,N,K, which is sometimes long in K.
Shape draw_gemm_shape(bool batched, int64_t n_multiple, int64_t k_multiple, Random& random);

// Each fault everywhere, and in one tile or batch entry. With several shapes, it is on only for the
// M of the last, and the others are there to be right.
MutantConfig gemm_config(const std::string& arch, const std::vector<Shape>& shapes,
                         const Keys& keys = {}, const Names& only = {},
                         const std::vector<Exclusion>& except = {});

// Tries each of gemm_faults() on a sample of the elements, and then looks for a part of K.
void diagnose_gemm(const Case& failed, Verdict& verdict);

}  // namespace fp8check
