// The built-in kernels. Each is a file in kernels/ that defines one of these functions.
#include <map>

#include "kernels/call.h"

namespace fp8check::device {

void run_gemm(const Call& call);
void run_mma(const Call& call);

void run_operation(const Call& call) {
  static const std::map<std::string, void (*)(const Call&)> operations{
      {"blockscale", run_gemm}, {"mxfp8", run_gemm}, {"a8w8", run_gemm},
      {"a16w16", run_gemm},     {"mma", run_mma},
  };
  const auto found = operations.find(call.kernel());
  if (found == operations.end()) unsupported("there is no built-in kernel for " + call.kernel());
  found->second(call);
}

}  // namespace fp8check::device
