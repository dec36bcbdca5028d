#include "run/decoy.h"

#include <cmath>

#include "contract.h"
#include "format_traits.h"

namespace fp8check {

Case decoy_of(Case decoy) {
  decoy.generated.reset();
  const std::string first = find_operation(decoy.kernel).inputs().front();
  for (auto& [name, tensor] : decoy.tensors) {
    const Dtype dtype = tensor.dtype();
    const bool is_scale = name.ends_with("scale");
    if (is_output(name) ||
        (is_scale ? dtype != Dtype::f32 : is_integer(dtype) && dtype != Dtype::int8)) {
      continue;
    }
    tensor = Tensor::copy_of(dtype, tensor.shape(), tensor.data());
    bool is_signed = false;
    for (int64_t i = 0; i < tensor.size() && !is_signed; ++i) is_signed = tensor.value(i) < 0;
    const int64_t columns = tensor.shape().empty() ? 1 : tensor.shape().back();
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const double value = tensor.value(i);
      if (!std::isfinite(value) || value == 0) continue;
      if (!is_scale) {
        const bool has_opposite = is_signed && (dtype != Dtype::int8 || value > -128);
        if (has_opposite && (name == first || i / columns % 2 == 1)) tensor.set_value(i, -value);
      } else if (value != 1 && std::isnormal(static_cast<float>(value / 2))) {
        tensor.set_value(i, value / 2);  // a 1 may stand for a scale that the kernel does not take
      }
    }
  }
  return decoy;
}

}  // namespace fp8check
