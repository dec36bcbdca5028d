// Where a tensor lies in its buffer: between guard zones, and perhaps with gaps between its rows.
#pragma once

#include <string>
#include <vector>

#include "fp8check/tensor.h"

namespace fp8check {

constexpr int64_t kBufferAlignment = 256;

// The host has an image of the buffer, in which every byte that is not an input is poison.
class GuardedBuffer {
 public:
  // A stretch of the image, and where it starts in the buffer.
  struct Piece {
    int64_t in_image, in_buffer, bytes;
  };

  // A tight frame has no guard behind it.
  GuardedBuffer(const Tensor& tensor, uint8_t poison, int64_t gap, bool tight);

  // A frame whose last slices lie past 2^31 elements and 2^32 bytes, though no stride is that long.
  // The image leaves out most of what is between them.
  static GuardedBuffer far_apart(const Tensor& tensor, uint8_t poison);
  static bool can_be_far_apart(const Tensor& tensor);

  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] int64_t first_element() const { return guard_; }
  [[nodiscard]] int64_t image_bytes() const { return image_bytes_; }
  [[nodiscard]] int64_t buffer_bytes() const { return image_bytes_ + (rows_ - 1) * left_out_; }
  [[nodiscard]] std::vector<Piece> pieces() const;

  // `elements` is null for an output.
  void fill(std::byte* image, const std::byte* elements) const;
  void read(const std::byte* image, std::byte* elements) const;

  // The first row that differs from `elements`, or -1.
  [[nodiscard]] int64_t changed_row(const std::byte* image, const std::byte* elements) const;

  // Where the poison was overwritten, in words; empty if it was not.
  [[nodiscard]] std::string damage(const std::byte* image) const;

 private:
  // A row is an index of the axes before `inner`.
  GuardedBuffer(const Tensor& tensor, uint8_t poison, int64_t inner, int64_t gap, int64_t left_out,
                bool tight);
  [[nodiscard]] int64_t start_of(int64_t row) const { return guard_ + row * (row_bytes_ + gap_); }

  std::byte poison_;
  int64_t gap_, left_out_;  // after each row
  int64_t rows_ = 1, row_bytes_, guard_, image_bytes_;
  Shape strides_;
};

}  // namespace fp8check
