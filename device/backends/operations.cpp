// The built-in kernels. Each is a file in kernels/ that defines one of these functions.
#include <map>

#include "kernels/call.h"

namespace fp8check::device {

void run_blockscale(const Call& call);
void run_mma(const Call& call);

void run_operation(const Call& call) {
  static const std::map<std::string, void (*)(const Call&)> operations{
      {"blockscale", run_blockscale},
      {"mma", run_mma},
  };
  const auto found = operations.find(call.kernel());
  if (found == operations.end()) unsupported("there is no built-in kernel for " + call.kernel());
  found->second(call);
}

}  // namespace fp8check::device
