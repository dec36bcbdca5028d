// Laying a tensor out in its buffer, and finding what a kernel did to the bytes around it.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "fast/memory.h"
#include "gemm/gemm.h"
#include "run/buffers.h"

namespace fp8check {
namespace {

constexpr int64_t kLeastFarSlices = 3;   // with fewer, the stride would not fit 31 bits
constexpr int64_t kMostFarSlices = 512;  // each is copied on its own
constexpr int64_t kFarGap = 2048;

// The first axis with more than one index.
int64_t outer_axis(const Shape& shape) {
  return std::ranges::find_if(shape, [](int64_t length) { return length != 1; }) - shape.begin();
}

}  // namespace

GuardedBuffer::GuardedBuffer(const Tensor& tensor, uint8_t poison, int64_t gap, bool tight)
    : GuardedBuffer(tensor, poison, std::max<int64_t>(std::ssize(tensor.shape()) - 1, 0), gap, 0,
                    tight) {}

GuardedBuffer::GuardedBuffer(const Tensor& tensor, uint8_t poison, int64_t inner, int64_t gap,
                             int64_t left_out, bool tight)
    : poison_(std::byte{poison}),
      gap_(gap),
      left_out_(left_out),
      row_bytes_(size_of(tensor.dtype())),
      strides_(tensor.strides()) {
  const Shape& shape = tensor.shape();
  for (int64_t axis = std::ssize(shape); axis-- > inner;) row_bytes_ *= shape[axis];
  for (int64_t axis = inner; axis-- > 0; rows_ *= shape[axis]) {
    strides_[axis] = rows_ * (row_bytes_ + gap + left_out);
  }
  if (row_bytes_ == 0) rows_ = 0;
  // Room for the rest of a tile that is read or written without a mask.
  guard_ =
      round_up(std::clamp<int64_t>(256 * (row_bytes_ + gap), 1 << 12, 1 << 20), kBufferAlignment);
  image_bytes_ = round_up(start_of(rows_) + (tight ? 0 : guard_), kBufferAlignment);
}

bool GuardedBuffer::can_be_far_apart(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const int64_t axis = outer_axis(shape);
  return axis + 1 < std::ssize(shape) && kLeastFarSlices <= shape[axis] &&
         shape[axis] <= kMostFarSlices && tensor.size() > 0 && tensor.size() < 1 << 24;
}

GuardedBuffer GuardedBuffer::far_apart(const Tensor& tensor, uint8_t poison) {
  const int64_t axis = outer_axis(tensor.shape());
  const int64_t size = size_of(tensor.dtype());
  const int64_t reach = std::max<int64_t>(size, 2) << 31;
  const int64_t stride =
      std::min((reach + reach / 16) / (tensor.shape()[axis] - 1), size * (15 << 27));
  const int64_t left_out = round_up(stride, kFarGap);
  return {tensor, poison, axis + 1, kFarGap, left_out, false};
}

void GuardedBuffer::add_hole(int64_t before, int64_t bytes) {
  hole_start_ = guard_ + before;
  hole_bytes_ = bytes;
  // So that the buffer's start stays aligned if it is placed by its end.
  image_bytes_ = round_up(image_bytes_ + bytes, kBufferAlignment) - bytes;
}

std::vector<GuardedBuffer::Piece> GuardedBuffer::pieces() const {
  if (hole_bytes_ > 0) {
    return {{0, 0, hole_start_},
            {hole_start_, hole_start_ + hole_bytes_, image_bytes_ - hole_start_}};
  }
  if (left_out_ == 0) return {{0, 0, image_bytes_}};
  std::vector<Piece> pieces;
  for (int64_t row = 0, begin = 0; row < rows_; ++row) {
    const int64_t end = row + 1 == rows_ ? image_bytes_ : start_of(row + 1) - gap_ / 2;
    pieces.push_back({begin, begin + row * left_out_, end - begin});
    begin = end;
  }
  return pieces;
}

void GuardedBuffer::fill(std::byte* image, const std::byte* elements) const {
  std::fill_n(image, guard_, poison_);
  fast::for_each_band(rows_, row_bytes_ + gap_, [&](int64_t first, int64_t end) {
    if (elements == nullptr)
      return std::fill(image + start_of(first), image + start_of(end), poison_);
    for (int64_t row = first; row < end; ++row) {
      std::memcpy(image + start_of(row), elements + row * row_bytes_, row_bytes_);
      std::fill_n(image + start_of(row) + row_bytes_, gap_, poison_);
    }
  });
  std::fill(image + start_of(rows_), image + image_bytes_, poison_);
}

void GuardedBuffer::read(const std::byte* image, std::byte* elements) const {
  fast::for_each_band(rows_, row_bytes_, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      std::memcpy(elements + row * row_bytes_, image + start_of(row), row_bytes_);
    }
  });
}

int64_t GuardedBuffer::changed_row(const std::byte* image, const std::byte* elements) const {
  int64_t changed = rows_;
  std::mutex mutex;
  fast::for_each_band(rows_, row_bytes_, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      if (std::memcmp(elements + row * row_bytes_, image + start_of(row), row_bytes_) == 0)
        continue;
      const std::scoped_lock lock(mutex);
      changed = std::min(changed, row);
      return;
    }
  });
  return changed < rows_ ? changed : -1;
}

std::string GuardedBuffer::damage(const std::byte* image) const {
  const auto touched = [&](int64_t begin, int64_t end) {
    return begin < end && (image[begin] != poison_ ||
                           std::memcmp(image + begin, image + begin + 1, end - begin - 1) != 0);
  };
  if (touched(0, guard_)) return "before the start of";
  for (int64_t row = 0; row < rows_; ++row) {
    if (touched(start_of(row) + row_bytes_, start_of(row + 1))) {
      return fmt::format("into the gap after row {} of", row);
    }
  }
  return touched(start_of(rows_), image_bytes_) ? "past the end of" : "";
}

}  // namespace fp8check
