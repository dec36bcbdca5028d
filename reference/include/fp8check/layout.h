// How a matrix of scales or weights is stored. docs/quantizers.md says who uses each layout.
#pragma once

#include <cstdint>
#include <string_view>

namespace fp8check {

enum class Layout : uint8_t {
  row_major,
  transposed,
  tma_aligned,      ///< Transposed, with the rows padded to a multiple of 4.
  packed_ue8m0,     ///< tma_aligned int32 words, each with four neighbouring e8m0 codes of a row.
  swizzle_128x4,    ///< Tiles of 128x4, each with its four bands of 32 rows interleaved.
  aiter_shuffle,    ///< Tiles of 32x8, in the order in which a wave's lanes load them.
  preshuffle_16x16  ///< For weights: 16x16 tiles in row-major order, each row-major inside.
};

/// As contract keys spell it, such as "tma-aligned".
std::string_view name_of(Layout layout);

/// Throws Error.
Layout parse_layout(std::string_view name);

}  // namespace fp8check
