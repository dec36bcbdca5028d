#include "fp8check/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "fast/memory.h"
#include "fp8check/error.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kMostElements = int64_t{1} << 40;

int64_t count_elements(const Shape& shape) {
  int64_t span = 1;  // with empty dimensions counted as 1, since strides multiply them
  for (const int64_t length : shape) {
    if (length < 0 || length > kMostElements / span) {
      throw Error(
          fmt::format("shape [{}] is negative or has over 2^40 elements", fmt::join(shape, ",")));
    }
    span *= std::max<int64_t>(length, 1);
  }
  return std::count(shape.begin(), shape.end(), 0) > 0 ? 0 : span;
}

// A fixed-size copy compiles to one move.
void copy_element(void* to, const void* from, int bytes) {
  switch (bytes) {
    case 1:
      std::memcpy(to, from, 1);
      break;
    case 2:
      std::memcpy(to, from, 2);
      break;
    case 4:
      std::memcpy(to, from, 4);
      break;
    default:
      std::memcpy(to, from, 8);
  }
}

}  // namespace

Tensor::Tensor(Dtype dtype, Shape shape) : Tensor(dtype, std::move(shape), nullptr) {
  data_.reset(static_cast<std::byte*>(std::calloc(size_ + 1, size_of(dtype))), std::free);
  if (!data_) {
    throw Unavailable(fmt::format("out of memory for a {} tensor of shape [{}]", name_of(dtype),
                                  fmt::join(shape_, ",")));
  }
  fast::prefer_huge_pages(data_.get(), size_ * size_of(dtype));
}

Tensor::Tensor(Dtype dtype, Shape shape, std::shared_ptr<std::byte> data, Shape strides)
    : dtype_(dtype),
      shape_(std::move(shape)),
      strides_(shape_.size()),
      size_(count_elements(shape_)),
      data_(std::move(data)) {
  int64_t stride = size_of(dtype);
  for (size_t axis = shape_.size(); axis-- > 0; stride *= shape_[axis]) strides_[axis] = stride;
  if (strides.empty() || strides == strides_) return;
  if (strides.size() != shape_.size()) throw Error("a tensor needs one stride for each dimension");
  strides_ = std::move(strides);
  contiguous_ = false;
}

Tensor Tensor::copy_of(Dtype dtype, Shape shape, const void* data) {
  Tensor copy(dtype, std::move(shape));
  fast::copy(static_cast<const std::byte*>(data), copy.size() * size_of(dtype), copy.data());
  return copy;
}

int64_t Tensor::offset_of(int64_t index) const {
  if (contiguous_) return strides_.empty() ? 0 : index * strides_.back();
  int64_t offset = 0;
  for (size_t axis = shape_.size(); axis-- > 0; index /= shape_[axis]) {
    offset += index % shape_[axis] * strides_[axis];
  }
  return offset;
}

uint64_t Tensor::code(int64_t index) const {
  uint64_t code = 0;
  copy_element(&code, data() + offset_of(index), size_of(dtype_));
  return code;
}

void Tensor::set_code(int64_t index, uint64_t code) {
  copy_element(data() + offset_of(index), &code, size_of(dtype_));
}

void Tensor::set_value(int64_t index, double value) {
  if (dtype_ == Dtype::f64) return set_code(index, std::bit_cast<uint64_t>(value));
  if (!is_integer(dtype_)) return set_code(index, nearest_code(dtype_, value));
  const Format& format = format_of(dtype_);
  const double high = format.bits == 64 ? 0x1p53 : largest(dtype_);
  const double low = format.kind == FormatClass::unsigned_integer ? 0 : -high - 1;
  const double whole = std::isnan(value) ? 0 : std::clamp(std::nearbyint(value), low, high);
  set_code(index, static_cast<uint64_t>(static_cast<int64_t>(whole)));
}

Tensor Tensor::contiguous() const {
  if (contiguous_) return *this;
  Tensor copy(dtype_, shape_);
  const int bytes = size_of(dtype_);
  const int64_t row = shape_.back();
  for (int64_t start = 0; start < size_; start += row) {
    const std::byte* from = data() + offset_of(start);
    for (int64_t i = 0; i < row; ++i) {
      copy_element(copy.data() + (start + i) * bytes, from + i * strides_.back(), bytes);
    }
  }
  return copy;
}

Tensor Tensor::view(Dtype dtype, Shape shape, int64_t offset, Shape strides) const {
  return {dtype, std::move(shape), {data_, data_.get() + offset}, std::move(strides)};
}

}  // namespace fp8check
