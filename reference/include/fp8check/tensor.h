#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "fp8check/format.h"

namespace fp8check {

using Shape = std::vector<int64_t>;

/// A strided array of codes. Copies share their storage. Elements are numbered in row-major order,
/// whatever the strides.
class Tensor {
 public:
  Tensor() = default;

  /// A contiguous tensor of zero bytes. Throws Error for a negative or absurd size.
  Tensor(Dtype dtype, Shape shape);

  /// A view of memory that `data` keeps alive. Strides are in bytes; none means contiguous.
  Tensor(Dtype dtype, Shape shape, std::shared_ptr<std::byte> data, Shape strides = {});

  /// A contiguous tensor holding a copy of the contiguous elements at `data`.
  static Tensor copy_of(Dtype dtype, Shape shape, const void* data);

  [[nodiscard]] Dtype dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::byte* data() { return data_.get(); }

  [[nodiscard]] uint64_t code(int64_t index) const;
  [[nodiscard]] double value(int64_t index) const { return decode(dtype_, code(index)); }
  void set_code(int64_t index, uint64_t code);

  /// Stores `value` rounded to nearest even; an integer type saturates.
  void set_value(int64_t index, double value);

  /// This tensor if it is contiguous, and otherwise a contiguous copy.
  [[nodiscard]] Tensor contiguous() const;

  /// A view of the same storage, starting `offset` bytes in.
  [[nodiscard]] Tensor view(Dtype dtype, Shape shape, int64_t offset = 0, Shape strides = {}) const;

 private:
  [[nodiscard]] int64_t offset_of(int64_t index) const;

  Dtype dtype_ = Dtype::f32;
  Shape shape_{0};
  Shape strides_{4};
  int64_t size_ = 0;
  bool contiguous_ = true;
  std::shared_ptr<std::byte> data_;
};

}  // namespace fp8check
