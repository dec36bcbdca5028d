#include "run/decoy.h"

#include <cmath>
#include <utility>

#include "contract.h"
#include "format_traits.h"

namespace fp8check {

Case decoy_of(Case decoy) {
  decoy.generated.reset();
  for (auto& [name, tensor] : decoy.tensors) {
    const Dtype dtype = tensor.dtype();
    const bool is_scale = name.ends_with("scale");
    if (is_output(name) ||
        (is_scale ? dtype != Dtype::f32 : is_integer(dtype) && dtype != Dtype::int8)) {
      continue;
    }
    tensor = Tensor::copy_of(dtype, tensor.shape(), tensor.data());
    uint64_t carried = 0;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const double value = tensor.value(i);
      if (!std::isfinite(value)) continue;
      if (!is_scale) {
        tensor.set_code(i, std::exchange(carried, tensor.code(i)));
      } else if (value != 1 && std::isnormal(static_cast<float>(value / 2))) {
        tensor.set_value(i, value / 2);  // a 1 may stand for a scale that the kernel does not take
      }
    }
  }
  return decoy;
}

}  // namespace fp8check
