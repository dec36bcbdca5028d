#include "tools/gemm_kernels.h"

#include "core/contract.h"

namespace fp8check::testing {

Case filled_by(const GemmKernel& kernel, const Case& made) {
  Case filled = with_blank_outputs(made);
  kernel.run(filled);
  return filled;
}

Verdict first_failure(const Request& request, const std::function<Case(const Case&)>& kernel) {
  for (const auto& planned : plan(request)) {
    Case made = planned.make();
    made.tensors["out"] = kernel(made).tensors.at("out");
    if (Verdict verdict = verify(made); verdict.status == Status::fail) return verdict;
  }
  return {};
}

Verdict misreading(const Request& request, const std::string& name,
                   const std::function<double(const Tensor&, int64_t)>& read) {
  return first_failure(request, [&](Case made) {
    const Tensor stored = made.tensors.at(name);
    // A misread e8m0 scale need not be one.
    Tensor& seen = made.tensors[name] =
        Tensor(stored.dtype() == Dtype::e8m0 ? Dtype::f32 : stored.dtype(), stored.shape());
    for (int64_t i = 0; i < seen.size(); ++i) seen.set_value(i, read(stored, i));
    return filled_by({{"wide", OneWindow{32, 25, 23, -133}, Evidence::assumed}}, made);
  });
}

}  // namespace fp8check::testing
