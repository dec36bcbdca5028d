// Every operation, in the order of `fp8check list`.
#include "core/operation.h"
#include "ops/gemm/operation.h"

namespace fp8check {

const Operation& attention_operation();
const Operation& bmm_operation();
const Operation& convert_operation();
const Operation& linear_operation();
const Operation& mma_operation();
const Operation& moe_operation();
const Operation& paged_attention_operation();
const Operation& paged_store_operation();
const Operation& quant_operation(std::string_view name);
const Operation& rmsnorm_operation();
const Operation& silu_mul_operation();

const std::vector<const Operation*>& all_operations() {
  static const std::vector<const Operation*> operations{
      &gemm_operation("blockscale"),
      &gemm_operation("mxfp8"),
      &gemm_operation("a8w8"),
      &gemm_operation("a16w16"),
      &mma_operation(),
      &convert_operation(),
      &quant_operation("quant-tensor"),
      &quant_operation("quant-token"),
      &quant_operation("quant-group"),
      &quant_operation("quant-block"),
      &quant_operation("quant-mx"),
      &rmsnorm_operation(),
      &silu_mul_operation(),
      &bmm_operation(),
      &linear_operation(),
      &moe_operation(),
      &attention_operation(),
      &paged_store_operation(),
      &paged_attention_operation(),
  };
  return operations;
}

}  // namespace fp8check
