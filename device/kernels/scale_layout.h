// A matrix of scales, by row and group, in any of the layouts that it may be stored in.
#pragma once

#include "kernels/call.h"

namespace fp8check::device {

// Code 0 is the subnormal 2^-127, and 255 is NaN.
FP8CHECK_DEVICE float from_e8m0(uint8_t code) {
  const uint32_t bits = uint32_t{code} << 23 | (code == 0 || code == 255 ? 1U << 22 : 0);
  return read<float>(&bits);
}

class Scales {
 public:
  Scales() = default;

  // The tensor `name`, whose layout is the key NAME_layout. Fails unless it has the stored shape of
  // `rows` x `groups` scales.
  Scales(const Call& call, const std::string& name, int64_t rows, int64_t groups)
      : Scales(call.matrix(name), layout_of(call, name), rows, groups) {}

  // For one matrix of a batch, and `layout_of` its tensor.
  Scales(const Matrix& stored, int layout, int64_t rows, int64_t groups)
      : stored_(stored), layout_(static_cast<Layout>(layout)) {
    const bool words = layout_ == packed;
    bytes_ = words || stored.format == Format::e8m0 || stored.format == Format::uint8;
    const bool floats = is_wide_float(stored.format);
    require(words ? stored.format == Format::int32 : bytes_ || (floats && layout_ < packed),
            "scales of a type that their layout holds");
    const auto up = [](int64_t x, int64_t unit) { return pieces(x, unit) * unit; };
    const int64_t shapes[][2] = {{rows, groups},
                                 {groups, rows},
                                 {groups, up(rows, 4)},
                                 {pieces(groups, 4), up(rows, 4)},
                                 {up(rows, 128), up(groups, 4)},
                                 {up(rows, 256), up(groups, 8)}};
    require(stored.rows == shapes[layout][0] && stored.columns == shapes[layout][1],
            "one scale for each block");
  }

  static int layout_of(const Call& call, const std::string& name) {
    return call.choice(name + "_layout", {"row-major", "transposed", "tma-aligned", "packed-ue8m0",
                                          "swizzle-128x4", "aiter-shuffle"});
  }

  // Whether each scale is one e8m0 byte.
  [[nodiscard]] FP8CHECK_ANYWHERE bool are_bytes() const { return bytes_; }

  [[nodiscard]] FP8CHECK_DEVICE uint8_t* at(int64_t row, int64_t group) const {
    if (layout_ == row_major) return stored_.at(row, group);
    if (layout_ < packed) return stored_.at(group, row);
    if (layout_ == packed) return stored_.at(group >> 2, row) + (group & 3);
    // The position in a tile takes its bits from the row's and the group's.
    int64_t position = 0;
    if (layout_ == swizzle) {
      const int64_t tile = (row >> 7) * (stored_.columns >> 2) + (group >> 2);
      position = tile << 9 | (row & 31) << 4 | (row >> 5 & 3) << 2 | (group & 3);
    } else {
      const int64_t tile = (row >> 5) * (stored_.columns >> 3) + (group >> 3);
      position = tile << 8 | (group & 3) << 6 | (row & 15) << 2 | (group & 4) >> 1 | (row >> 4 & 1);
    }
    return stored_.at(position / stored_.columns, position % stored_.columns);
  }

  [[nodiscard]] FP8CHECK_DEVICE float load(int64_t row, int64_t group) const {
    return bytes_ ? from_e8m0(*at(row, group)) : load_float(stored_.format, at(row, group));
  }

  // A byte keeps the exponent field alone.
  FP8CHECK_DEVICE void store(int64_t row, int64_t group, float scale) const {
    if (bytes_) {
      *at(row, group) = static_cast<uint8_t>(read<uint32_t>(&scale) >> 23);
    } else {
      store_float(stored_.format, at(row, group), scale);
    }
  }

  // For a writer of `rows` x `groups` scales: zeroes the padding that the layout defines, as far as
  // it lies to the right of this scale or below it.
  FP8CHECK_DEVICE void pad(int64_t row, int64_t group, int64_t rows, int64_t groups) const {
    if (layout_ != packed && layout_ != swizzle) return;
    const int64_t bottom = layout_ == swizzle && row == rows - 1 ? row | 127 : row;
    const int64_t right = group == groups - 1 ? group | 3 : group;
    for (int64_t r = row; r <= bottom; ++r) {
      for (int64_t g = r == row ? group + 1 : group; g <= right; ++g) *at(r, g) = 0;
    }
  }

 private:
  enum Layout : uint8_t { row_major, transposed, tma_aligned, packed, swizzle, shuffle };

  Matrix stored_{};
  Layout layout_ = row_major;
  bool bytes_ = false;
};

}  // namespace fp8check::device
