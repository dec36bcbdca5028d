#include "ops/gemm/probes/exact.h"

#include "core/contract.h"
#include "ops/gemm/operation.h"
#include "ops/gemm/probes/parts.h"
#include "ops/gemm/subnormals.h"

namespace fp8check {

ProbeSetting probe_setting(const Case& contract, const Shape& shape, bool nan) {
  const ScaleBlocks blocks = gemm_operation_of(contract).scale_blocks(contract);
  const int64_t m = shape.end()[-3];
  const int64_t n = shape.end()[-2];
  const int64_t k = shape.back();
  return {gemm_contract(contract),
          dtype_key(contract, "a_dtype"),
          blocks.kind,
          m,
          n,
          k,
          ceil_div(m, blocks.a_rows),
          ceil_div(n, blocks.b_rows),
          ceil_div(k, blocks.k),
          ceil_div(k, std::min(blocks.k, kPromotion)),
          nan,
          contract.arch != "cpu",  // where bf16 instructions flush them
          keeps_f32_subnormals(contract)};
}

std::vector<ExactProbe> exact_probes(const ProbeSetting& setting) {
  gemm_probes::ProbeList list;
  add_operand_probes(setting, list);
  add_special_probes(setting, list);
  add_scale_probes(setting, list);
  add_rounding_probes(setting, list);
  add_precision_probes(setting, list);
  return list.probes;
}

}  // namespace fp8check
