#include "fast/blocks.h"

#include <hwy/base.h>

#include <array>
#include <cstring>
#include <mutex>
#include <new>

#include "fast/dense.h"
#include "fp8check/error.h"
#include "gemm_bound.h"

namespace fp8check::fast {
namespace {

// What the scalar model makes of each code of an 8-bit or 16-bit format.
struct Tables {
  std::vector<float> value, weight;
  std::vector<int16_t> lowest_bit;

  [[nodiscard]] const float* of(Factor factor) const {
    return (factor == Factor::value ? value : weight).data();
  }
};

const Tables& tables_of(Dtype dtype) {
  constexpr size_t kDtypes = static_cast<size_t>(Dtype::int64) + 1;
  static std::array<Tables, kDtypes> all;
  static std::array<std::once_flag, kDtypes> filled;
  Tables& tables = all[static_cast<size_t>(dtype)];
  std::call_once(filled[static_cast<size_t>(dtype)], [&] {
    if (size_of(dtype) > 2) throw Error(std::string(name_of(dtype)) + " is not an operand format");
    for (uint32_t code = 0; code < 1U << format_of(dtype).bits; ++code) {
      const double x = decode(dtype, code);
      tables.value.push_back(static_cast<float>(x));
      tables.weight.push_back(static_cast<float>(weight_of(dtype, x)));
      // No other factor brings a zero's under kNoBit.
      tables.lowest_bit.push_back(
          static_cast<int16_t>(x == 0 || !std::isfinite(x) ? 2 * kNoBit : lowest_bit_of(x)));
    }
  });
  return tables;
}

// to[k * step] = table[code k of the row].
template <class Entry, class T>
void look_up(const Entry* table, const Row& row, int64_t length, T* to, int64_t step = 1) {
  const std::byte* codes = row.codes;
  if (size_of(row.dtype) == 1) {
    HWY_UNROLL(8)
    for (int64_t k = 0; k < length; ++k) to[k * step] = table[std::to_integer<uint8_t>(codes[k])];
    return;
  }
  for (int64_t k = 0; k < length; ++k) {
    uint16_t code = 0;
    std::memcpy(&code, codes + 2 * k, 2);
    to[k * step] = table[code];
  }
}

// Aligned, so that the order of Eigen's additions does not depend on where an array lies.
template <class T>
auto allocate(int64_t count) {
  auto array = hwy::AllocateAligned<T>(std::max<int64_t>(count, 1));
  if (!array) throw std::bad_alloc();
  return array;
}

}  // namespace

template <class T>
BlockSums<T>::BlockSums(const Gemm& gemm, const Tile& tile, Factor factor)
    : gemm_(gemm),
      tile_(tile),
      factor_(factor),
      a_(allocate<T>(tile.rows * gemm.block())),
      b_(allocate<T>(tile.columns * gemm.block())),
      sums_(allocate<T>(tile.size())) {}

template <class T>
void BlockSums<T>::compute(int64_t begin, int64_t length) {
  const auto unpack = [&](const Operand& operand, int64_t first, int64_t rows, T* to) {
    const float* table = tables_of(operand.codes.dtype()).of(factor_);
    for (int64_t i = 0; i < rows; ++i) {
      look_up(table, operand.row(first + i, begin), length, to + i * length);
    }
  };
  unpack(gemm_.a, tile_.row, tile_.rows, a_.get());
  unpack(gemm_.b, tile_.column, tile_.columns, b_.get());
  fast::compute(Product<T>{a_.get(), b_.get(), sums_.get(), tile_.rows, tile_.columns, length});
}

template class BlockSums<float>;
template class BlockSums<double>;

LowestBits::LowestBits(const Gemm& gemm, const Tile& tile)
    : gemm_(gemm),
      tile_(tile),
      width_(round_up(tile.columns, kLeastSumColumns)),
      a_(tile.rows * gemm.block()),
      b_(width_ * gemm.block()),
      bits_(tile.rows * width_) {}

void LowestBits::compute(int64_t begin, int64_t length) {
  const int16_t* a_table = tables_of(gemm_.a.codes.dtype()).lowest_bit.data();
  const int16_t* b_table = tables_of(gemm_.b.codes.dtype()).lowest_bit.data();
  for (int64_t i = 0; i < tile_.rows; ++i) {
    look_up(a_table, gemm_.a.row(tile_.row + i, begin), length, &a_[i * length]);
  }
  for (int64_t j = 0; j < tile_.columns; ++j) {
    look_up(b_table, gemm_.b.row(tile_.column + j, begin), length, &b_[j], width_);
  }
  least_sums({a_.data(), b_.data(), bits_.data(), tile_.rows, width_, length}, kNoBit);
}

}  // namespace fp8check::fast
