#include "layout.h"

#include <fmt/format.h>

#include "fast/parallel.h"
#include "fp8check/error.h"
#include "names.h"

namespace fp8check {
namespace {

// Where element (r, c) is stored, in elements.
int64_t offset_in(Layout layout, int64_t rows, int64_t columns, int64_t r, int64_t c) {
  switch (layout) {
    case Layout::transposed:
      return c * rows + r;
    case Layout::preshuffle_16x16:
      return r / 16 * 16 * columns + c / 16 * 256 + r % 16 * 16 + c % 16;
    case Layout::row_major:
      break;
  }
  return r * columns + c;
}

// Calls visit(row-major offset, stored offset) for each element.
template <class Visit>
void for_each_offset(Layout layout, int64_t rows, int64_t columns, const Visit& visit) {
  fast::parallel_for(rows, [&](int64_t r) {
    for (int64_t c = 0; c < columns; ++c) {
      visit(r * columns + c, offset_in(layout, rows, columns, r, c));
    }
  });
}

}  // namespace

Layout parse_layout(std::string_view name) {
  return static_cast<Layout>(
      find_name("layout", name, {"row-major", "transposed", "preshuffle-16x16"}));
}

Shape stored_shape(Layout layout, int64_t rows, int64_t columns) {
  if (layout == Layout::preshuffle_16x16 && (rows % 16 != 0 || columns % 32 != 0)) {
    throw Error(fmt::format(
        "preshuffle-16x16 needs N to be a multiple of 16 and K of 32, but N = {} and K = {}", rows,
        columns));
  }
  return layout == Layout::transposed ? Shape{columns, rows} : Shape{rows, columns};
}

Tensor pack(Layout layout, const Tensor& matrix) {
  if (layout == Layout::row_major) return matrix;
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  Tensor stored(matrix.dtype(), stored_shape(layout, rows, columns));
  for_each_offset(layout, rows, columns,
                  [&](int64_t from, int64_t to) { stored.set_code(to, matrix.code(from)); });
  return stored;
}

Tensor unpack(Layout layout, const Tensor& stored, int64_t rows, int64_t columns) {
  if (layout == Layout::row_major) return stored;
  Tensor matrix(stored.dtype(), {rows, columns});
  for_each_offset(layout, rows, columns,
                  [&](int64_t to, int64_t from) { matrix.set_code(to, stored.code(from)); });
  return matrix;
}

}  // namespace fp8check
