#include "ops/gemm/faults.h"

#include "ops/gemm/faults/parts.h"
#include "ops/gemm/operation.h"
#include "ops/gemm/subnormals.h"
#include "quant/layout.h"

namespace fp8check {

Faults<GemmKernel> gemm_faults(const GemmSite& site) {
  gemm_fault::FaultList list{site};
  add_output_faults(list);
  add_scale_faults(list);
  add_sum_faults(list);
  add_code_faults(list);
  return std::move(list.faults);
}

Faults<GemmKernel> gemm_faults(const Case& contract, const Shape& shape) {
  const Gemm blank = gemm_operation_of(contract).blank(contract, {shape.end() - 3, shape.end()});
  return gemm_faults(site_of(contract, blank, shape.size() > 3));
}

GemmSite site_of(const Case& contract, const Gemm& gemm, bool batched) {
  const bool shuffled = parse_layout(contract.keys.at("a_scale_layout")) == Layout::aiter_shuffle ||
                        parse_layout(contract.keys.at("b_scale_layout")) == Layout::aiter_shuffle;
  return {gemm, gemm_operation_of(contract).scale_blocks(contract).kind, batched,
          shuffled && gemm.a.groups % 8 != 0, keeps_f32_subnormals(contract)};
}

}  // namespace fp8check
