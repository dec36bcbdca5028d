// The functions of fp8check/numerics.h that take each element by itself.
#include <fmt/format.h>

#include "core/contract.h"
#include "fast/cast.h"
#include "fp8check/numerics.h"

namespace fp8check::numerics {
namespace {

Dtype narrower_of(Dtype first, Dtype second) {
  if (first == second) return first;
  if (is_integer(first) != is_integer(second)) return is_integer(first) ? second : first;
  if (size_of(first) != size_of(second) && !is_integer(first)) {
    return size_of(first) < size_of(second) ? first : second;
  }
  throw Error(fmt::format("the tensors are {} and {}: {}", name_of(first), name_of(second),
                          is_integer(first) ? "integers must have the same type"
                                            : "give the dtype whose ULPs are to be counted"));
}

}  // namespace

Tensor cast(const Tensor& x, Dtype dtype, Overflow overflow, Rounding rounding) {
  if (is_integer(dtype)) {
    throw Error(fmt::format("cast gives floating-point formats, and {} is none", name_of(dtype)));
  }
  if (dtype == Dtype::f64) return fast::decoded(x.contiguous());
  return fast::cast(x.contiguous(), dtype, rounding,
                    [=](double value) { return encode(dtype, value, rounding, overflow); });
}

Tensor ulp_distance(const Tensor& first, const Tensor& second, std::optional<Dtype> dtype) {
  if (first.shape() != second.shape()) {
    throw Error(fmt::format("the tensors must have one shape, but have {} and {}",
                            to_string(first.shape()), to_string(second.shape())));
  }
  const Dtype counted = dtype ? *dtype : narrower_of(first.dtype(), second.dtype());
  const bool has_inf = format_of(counted).specials == Specials::ieee;
  const auto rounded = [&](const Tensor& x) {
    if (x.dtype() == counted) return x.contiguous();
    return cast(x, counted, has_inf ? Overflow::ieee : Overflow::saturate);
  };
  return fast::ulp_distances(rounded(first), rounded(second));
}

}  // namespace fp8check::numerics
