// Other data for a case's shape: see priming_inputs().
#include <cmath>

#include "core/contract.h"
#include "run/case_runner.h"

namespace fp8check {
namespace {

// A 1 stays, since it may stand for a scale that the kernel does not take.
void halve(Tensor& scales) {
  for (int64_t i = 0; i < scales.size(); ++i) {
    const double value = scales.value(i);
    if (value != 1 && std::isnormal(static_cast<float>(value / 2))) scales.set_value(i, value / 2);
  }
}

// Every row, or else the odd ones. A tensor with no negative value stays as it is.
void negate(Tensor& tensor, bool every_row) {
  bool is_signed = false;
  for (int64_t i = 0; i < tensor.size() && !is_signed; ++i) is_signed = tensor.value(i) < 0;
  if (!is_signed) return;
  const int64_t columns = tensor.shape().empty() ? 1 : tensor.shape().back();
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (!every_row && i / columns % 2 == 0) continue;
    const double value = tensor.value(i);
    const bool has_opposite = tensor.dtype() != Dtype::int8 || value > -128;
    if (std::isfinite(value) && value != 0 && has_opposite) tensor.set_value(i, -value);
  }
}

}  // namespace

Case priming_inputs(Case priming) {
  priming.generated.reset();
  const std::string first = find_operation(priming.kernel).inputs().front();
  for (auto& [name, tensor] : priming.tensors) {
    const Dtype dtype = tensor.dtype();
    const bool is_scale = name.ends_with("scale");
    if (is_output(name) ||
        (is_scale ? dtype != Dtype::f32 : is_integer(dtype) && dtype != Dtype::int8)) {
      continue;
    }
    tensor = Tensor::copy_of(dtype, tensor.shape(), tensor.data());
    if (is_scale) {
      halve(tensor);
    } else {
      negate(tensor, name == first);
    }
  }
  return priming;
}

}  // namespace fp8check
