// Right and wrong kernels for any operation that is a GEMM underneath.
#pragma once

#include "core/operation.h"
#include "faults/mutant.h"
#include "ops/gemm/faults.h"

namespace fp8check {

// Fills in the `out` of a case of a GemmOperation.
void run_gemm_kernel(const GemmKernel& kernel, Case& filled);

// A right kernel for a complete contract. Its unit is one that the arch may have.
GemmKernel random_gemm_kernel(const Case& contract, Random random);

// The same, drawn from more than GemmKernel can do. `how` takes its description.
std::function<void(Case&)> random_right_gemm(const Case& contract, Random random, std::string& how);

// A random arch and contract, with no shape yet.
Request draw_request(const Operation& operation, Random& random);

// A small ragged shape [B x] M x N x K, which is sometimes long in K.
std::string draw_shape(bool batched, int64_t n_multiple, int64_t k_multiple, Random& random);

// Where some of the faults are tested.
struct Trials {
  std::string arch;
  Names shapes;  // with several, a fault is on only for the M of the last
  Keys keys;
  int64_t every = 1;    // of the faults, one in this many is taken
  Names kinds{};        // if not all
  bool reads_a = true;  // false if `a` is no input, so that nothing can misread it
};

// Runs a kernel on a case of the operation that is tested.
using GemmRunner = std::function<void(const GemmKernel&, Case&)>;

// Each fault on a right kernel of its own, and some of them gated. `product` is the contract of the
// GemmOperation that the kernel computes.
std::vector<Specimen> gemm_mutants(const std::string& kernel, const Trials& trials,
                                   const Case& product, const GemmRunner& run);

}  // namespace fp8check
