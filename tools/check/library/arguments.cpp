#include "library/arguments.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "judge/comparison.h"

namespace fp8check::numerics {

Tensor exactly_as(Dtype dtype, const Tensor& x, std::string_view name, std::string_view advice) {
  Tensor codes = is_integer(dtype) ? Tensor(dtype, x.shape()) : cast(x, dtype, Overflow::ieee);
  for (int64_t i = 0; i < x.size() && is_integer(dtype); ++i) codes.set_value(i, x.value(i));
  const Tensor changes = ulp_distance(x, codes, x.dtype() == Dtype::f32 ? Dtype::f32 : Dtype::f64);
  const auto* steps = reinterpret_cast<const double*>(changes.data());
  const int64_t i = std::find_if(steps, steps + x.size(), [](double n) { return n != 0; }) - steps;
  if (i == x.size()) return codes;
  throw Error(fmt::format("{}{} is {}, which {} cannot hold: {}", name,
                          to_string(index_in(x.shape(), i)), x.value(i), name_of(dtype), advice));
}

Tensor at_most_f32(const Tensor& x) {
  const bool is_other =
      x.dtype() == Dtype::f64 || (is_integer(x.dtype()) && size_of(x.dtype()) > 1);
  return is_other ? cast(x, Dtype::f32, Overflow::ieee) : x;
}

Tensor as_scales(const Tensor& scales, std::string_view name) {
  if (scales.dtype() == Dtype::int32) {
    throw Error(fmt::format("'{}' is int32: unpack packed-ue8m0 scales with from_layout", name));
  }
  if (scales.dtype() != Dtype::uint8) return scales;
  return scales.view(Dtype::e8m0, scales.shape(), 0, scales.strides());
}

}  // namespace fp8check::numerics
