#include "ops/gemm/operation.h"

namespace fp8check {

const Operation& a16w16_operation() {
  static const GemmOperation operation({.name = "a16w16",
                                        .summary = "bf16 or f16 GEMM",
                                        .operands = {Dtype::bf16, Dtype::f16},
                                        .scaled = false,
                                        .batches = true});
  return operation;
}

}  // namespace fp8check
