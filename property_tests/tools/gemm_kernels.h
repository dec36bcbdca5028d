// Running GEMM kernels, right and wrong, on a request's cases.
#pragma once

#include <functional>

#include "fp8check/check.h"
#include "ops/gemm/cpu_kernel.h"

namespace fp8check::testing {

// The case with the kernel's output.
Case filled_by(const GemmKernel& kernel, const Case& made);

// The verdict on the first of a request's cases that a kernel fails; not run if it fails none.
Verdict first_failure(const Request& request, const std::function<Case(const Case&)>& kernel);

// The same for a kernel that is right, but for how it reads each element of one input.
Verdict misreading(const Request& request, const std::string& name,
                   const std::function<double(const Tensor&, int64_t)>& read);

}  // namespace fp8check::testing
