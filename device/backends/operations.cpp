// The built-in kernels. Each is a file in kernels/ that defines one of these functions.
#include <map>

#include "kernels/call.h"

namespace fp8check::device {

void run_attention(const Call& call);
void run_convert(const Call& call);
void run_gemm(const Call& call);
void run_mma(const Call& call);
void run_paged_store(const Call& call);
void run_quant(const Call& call);
void run_rmsnorm(const Call& call);
void run_silu_mul(const Call& call);
void run_bmm(const Call& call);
void run_linear(const Call& call);
void run_moe(const Call& call);

void run_operation(const Call& call) {
  static const std::map<std::string, void (*)(const Call&)> operations{
      {"blockscale", run_gemm},
      {"mxfp8", run_gemm},
      {"a8w8", run_gemm},
      {"a16w16", run_gemm},
      {"mma", run_mma},
      {"convert", run_convert},
      {"quant-tensor", run_quant},
      {"quant-token", run_quant},
      {"quant-group", run_quant},
      {"quant-block", run_quant},
      {"quant-mx", run_quant},
      {"rmsnorm", run_rmsnorm},
      {"silu-mul", run_silu_mul},
      {"bmm", run_bmm},
      {"linear", run_linear},
      {"moe", run_moe},
      {"attention", run_attention},
      {"paged-attention", run_attention},
      {"paged-store", run_paged_store},
  };
  const auto found = operations.find(call.kernel());
  if (found == operations.end()) unsupported("there is no built-in kernel for " + call.kernel());
  found->second(call);
}

}  // namespace fp8check::device
