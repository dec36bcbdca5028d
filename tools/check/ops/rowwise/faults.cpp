#include "ops/rowwise/faults.h"

namespace fp8check {

Faults<RowKernel> row_faults(const Case& contract) {
  Faults<RowKernel> all =
      contract.kernel == "rmsnorm" ? norm_faults(contract) : silu_faults(contract);
  if (is_quantized(contract)) return all;
  all.emplace_back(FaultKind::truncation, "out", "it truncates", &RowKernel::rounding,
                   Rounding::toward_zero);
  all.emplace_back(FaultKind::ties_away, "out", "ties go away from zero", &RowKernel::rounding,
                   Rounding::nearest_away);
  return all;
}

void RowKernel::run(Case& filled) const {
  const Shape shape = filled.tensors.at("out").shape();
  const Dtype last = form.rounds == Rounds::none ? Dtype::f32 : form.dtype;
  Tensor values(is_quantized(filled) ? Dtype::f32 : form.dtype, shape);
  for (int64_t row = 0, i = 0; row < shape[0]; ++row) {
    for (auto [f, w] : factors(filled, form, row)) {
      if (form.rounds == Rounds::each) f = static_cast<float>(round_to(form.dtype, f));
      values.set_value(i++, decode(last, encode(last, f * w, rounding, Overflow::ieee)));
    }
  }
  row_operation_of(filled).store(filled, values, [&](Case& part) {
    if (quantizer) quantizer->run(part);
  });
}

}  // namespace fp8check
