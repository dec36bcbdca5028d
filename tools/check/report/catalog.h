// What `fp8check list` prints. catalog(), in the public header, has all kernels' keys at once.
#pragma once

#include "fp8check/case.h"

namespace fp8check {

// The kernels and the archs, on one screen.
std::string overview_of_kernels();

// The archs with their matrix instructions, and the back ends.
std::string describe_archs(const Profile* profile);

// The dimensions, tensors and keys of the request's kernel, under its arch and keys. Throws Error.
std::string describe_kernel(const Request& request);

// A Python function with that contract's parameters, and the command that checks it. Throws Error.
std::string function_to_copy(const Request& request);

}  // namespace fp8check
