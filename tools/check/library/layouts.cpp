// The layouts of fp8check/numerics.h.
#include <fmt/format.h>

#include "core/contract.h"
#include "library/arguments.h"
#include "quant/layout.h"

namespace fp8check::numerics {
namespace {

void expect_matrices(const Tensor& tensor, Layout layout) {
  if (tensor.shape().size() < 2) {
    throw Error(fmt::format("a layout holds matrices, but the tensor has the shape {}",
                            to_string(tensor.shape())));
  }
  if (layout == Layout::preshuffle_16x16 && size_of(tensor.dtype()) != 1) {
    throw Error(
        fmt::format("preshuffle-16x16 holds one-byte weights, not {}", name_of(tensor.dtype())));
  }
}

Tensor copy_of(const Tensor& tensor) {
  return Tensor::copy_of(tensor.dtype(), tensor.shape(), tensor.contiguous().data());
}

bool holds_e8m0_codes(const Tensor& tensor) {
  return tensor.dtype() == Dtype::e8m0 || tensor.dtype() == Dtype::uint8;
}

}  // namespace

Tensor to_layout(const Tensor& matrices, Layout layout) {
  expect_matrices(matrices, layout);
  if (layout == Layout::row_major) return copy_of(matrices);
  if (!needs_e8m0(layout) || holds_e8m0_codes(matrices)) return pack(layout, matrices);
  return pack(layout, exactly_as(Dtype::e8m0, matrices, "scales",
                                 fmt::format("{} holds only powers of two", name_of(layout))));
}

Tensor from_layout(const Tensor& stored, Layout layout, int64_t rows, int64_t columns) {
  expect_matrices(stored, layout);
  if (std::min(rows, columns) < 0 || std::max(rows, columns) > INT32_MAX) {
    throw Error(fmt::format("no matrix has {} rows and {} columns", rows, columns));
  }
  const Shape wanted = stored_shape(layout, rows, columns);
  if (!std::equal(wanted.begin(), wanted.end(), stored.shape().end() - 2)) {
    throw Error(fmt::format("{} stores a matrix of [{},{}] as {}, but the tensor has the shape {}",
                            name_of(layout), rows, columns, to_string(wanted),
                            to_string(stored.shape())));
  }
  const bool in_words = layout == Layout::packed_ue8m0;
  if (in_words ? stored.dtype() != Dtype::int32 : needs_e8m0(layout) && !holds_e8m0_codes(stored)) {
    throw Error(fmt::format("{} is stored as {}, but the tensor is {}", name_of(layout),
                            name_of(stored_dtype(layout, Dtype::e8m0)), name_of(stored.dtype())));
  }
  return layout == Layout::row_major ? copy_of(stored) : unpack(layout, stored, rows, columns);
}

}  // namespace fp8check::numerics
