#include "quant/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "fast/memory.h"
#include "fp8check/error.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

// In the order of Layout.
const Names& layout_names() {
  static const Names names{"row-major",     "transposed",    "tma-aligned",     "packed-ue8m0",
                           "swizzle-128x4", "aiter-shuffle", "preshuffle-16x16"};
  return names;
}

// Where element (r, c) is stored, in elements.
int64_t offset_in(Layout layout, int64_t rows, int64_t columns, int64_t r, int64_t c) {
  switch (layout) {
    case Layout::transposed:
      return c * rows + r;
    case Layout::tma_aligned:
      return c * round_up(rows, 4) + r;
    case Layout::packed_ue8m0:
      return (c / 4 * round_up(rows, 4) + r) * 4 + c % 4;
    case Layout::swizzle_128x4:
      return (r / 128 * ceil_div(columns, 4) + c / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 +
             c % 4;
    case Layout::aiter_shuffle:
      return r / 32 * 32 * round_up(columns, 8) + c / 8 * 256 + c % 4 * 64 + r % 16 * 4 +
             c % 8 / 4 * 2 + r % 32 / 16;
    case Layout::preshuffle_16x16:
      return r / 16 * 16 * columns + c / 16 * 256 + r % 16 * 16 + c % 16;
    case Layout::row_major:
      break;
  }
  return r * columns + c;
}

// Calls visit(row-major offset, stored offset, bytes) for each piece of `matrices` that is
// contiguous in both. Offsets are in bytes.
template <class Visit>
void for_each_piece(Layout layout, const Tensor& matrices, const Tensor& stored,
                    const Visit& visit) {
  if (matrices.size() == 0) return;
  const int64_t rows = matrices.shape().end()[-2];
  const int64_t columns = matrices.shape().back();
  const int64_t stored_size = stored.size() / (matrices.size() / (rows * columns));
  const int64_t size = size_of(matrices.dtype());
  const bool in_fours = layout == Layout::packed_ue8m0 || layout == Layout::swizzle_128x4;
  const int64_t piece = layout == Layout::preshuffle_16x16 ? 16
                        : in_fours && columns % 4 == 0     ? 4
                                                           : 1;
  // In every layout, an offset is the sum of its row's and its column's. A few rows go together,
  // since they share lines of the cache where they are stored.
  constexpr int64_t kRows = 16;
  const auto visit_band = [&](int64_t first, int64_t end, auto bytes) {
    for (; first < end; first += kRows) {
      const int64_t count = std::min(kRows, end - first);
      std::array<int64_t, kRows> starts{};
      for (int64_t i = 0, row = first; i < count; ++i, ++row) {
        starts[i] = row / rows * stored_size + offset_in(layout, rows, columns, row % rows, 0);
      }
      for (int64_t c = 0; c < columns; c += piece) {
        const int64_t offset = offset_in(layout, rows, columns, 0, c);
        for (int64_t i = 0; i < count; ++i) {
          visit(((first + i) * columns + c) * size, (starts[i] + offset) * size, bytes);
        }
      }
    }
  };
  fast::for_each_band(matrices.size() / columns, columns * size, [&](int64_t first, int64_t end) {
    // A copy of a fixed size is one move.
    if (piece * size == 1) return visit_band(first, end, std::integral_constant<int64_t, 1>());
    if (piece * size == 4) return visit_band(first, end, std::integral_constant<int64_t, 4>());
    if (piece * size == 16) return visit_band(first, end, std::integral_constant<int64_t, 16>());
    visit_band(first, end, piece * size);
  });
}

Shape with_last_two(Shape shape, const Shape& last) {
  std::copy(last.begin(), last.end(), shape.end() - 2);
  return shape;
}

// A view that numbers elements as offset_in does.
Tensor elements_of(Layout layout, const Tensor& stored) {
  return layout == Layout::packed_ue8m0 ? stored.view(Dtype::e8m0, {stored.size() * 4}) : stored;
}

}  // namespace

std::string_view name_of(Layout layout) { return layout_names()[static_cast<size_t>(layout)]; }

Layout parse_layout(std::string_view name) {
  return static_cast<Layout>(find_name("layout", name, layout_names()));
}

Names scale_layouts() { return {layout_names().begin(), layout_names().end() - 1}; }

Shape stored_shape(Layout layout, int64_t rows, int64_t columns) {
  switch (layout) {
    case Layout::transposed:
      return {columns, rows};
    case Layout::tma_aligned:
      return {columns, round_up(rows, 4)};
    case Layout::packed_ue8m0:
      return {ceil_div(columns, 4), round_up(rows, 4)};
    case Layout::swizzle_128x4:
      return {round_up(rows, 128), round_up(columns, 4)};
    case Layout::aiter_shuffle:
      return {round_up(rows, 256), round_up(columns, 8)};
    case Layout::preshuffle_16x16:
      if (rows % 16 == 0 && columns % 32 == 0) break;
      throw Error(fmt::format(
          "preshuffle-16x16 needs N to be a multiple of 16 and K of 32, but N = {} and K = {}",
          rows, columns));
    case Layout::row_major:
      break;
  }
  return {rows, columns};
}

Tensor pack(Layout layout, const Tensor& matrix) {
  if (layout == Layout::row_major) return matrix;
  if (needs_e8m0(layout) && size_of(matrix.dtype()) != 1) {
    throw Error(fmt::format("the layout {} holds e8m0 scales, not {}", name_of(layout),
                            name_of(matrix.dtype())));
  }
  const int64_t rows = matrix.shape().end()[-2];
  const int64_t columns = matrix.shape().back();
  Tensor stored(stored_dtype(layout, matrix.dtype()),
                with_last_two(matrix.shape(), stored_shape(layout, rows, columns)));
  if (layout == Layout::aiter_shuffle) {
    std::fill_n(stored.data(), stored.size(), std::byte{0xFF});
  } else if (layout == Layout::tma_aligned || layout == Layout::packed_ue8m0) {
    for (int64_t i = 0; i < stored.size(); ++i) {
      if (i % round_up(rows, 4) >= rows) stored.set_code(i, ~uint64_t{0});
    }
  }
  Tensor elements = elements_of(layout, stored);
  const Tensor source = matrix.contiguous();
  for_each_piece(layout, source, elements, [&](int64_t from, int64_t to, auto bytes) {
    std::memcpy(elements.data() + to, source.data() + from, bytes);
  });
  return stored;
}

Tensor unpack(Layout layout, const Tensor& stored, int64_t rows, int64_t columns) {
  if (layout == Layout::row_major) return stored;
  const Tensor elements = elements_of(layout, stored.contiguous());
  Tensor matrix(elements.dtype(), with_last_two(stored.shape(), {rows, columns}));
  for_each_piece(layout, matrix, elements, [&](int64_t to, int64_t from, auto bytes) {
    std::memcpy(matrix.data() + to, elements.data() + from, bytes);
  });
  return matrix;
}

}  // namespace fp8check
