// Paged keys or values, and the small tensors that go with them.
#pragma once

#include <tuple>

#include "kernels/call.h"

namespace fp8check::device {

struct PagedCodes {
  uint8_t* data;
  Format format;
  int64_t blocks, page, heads, size;
  int64_t block_stride, slot_stride, head_stride, element_stride;
  int64_t sixteen_stride;  // from one 16 elements to the next

  // `order` spells the axes: b for blocks, s for slots, h for heads, d for elements, and x for
  // sixteens of elements.
  PagedCodes(const Call& call, const std::string& name, std::string_view order) {
    const Batch all = call.batch(name);
    require(call.rank(name) == order.size(),
            name + " to have " + std::to_string(order.size()) + " axes");
    const auto axis = [&](char letter) -> std::pair<int64_t, int64_t> {
      const size_t i = order.find(letter);
      if (i + 1 == order.size()) return {all.first.columns, all.first.column_stride};
      if (i + 2 == order.size()) return {all.first.rows, all.first.row_stride};
      return {all.shape[i], all.strides[i]};
    };
    data = all.first.data;
    format = all.first.format;
    std::tie(blocks, block_stride) = axis('b');
    std::tie(page, slot_stride) = axis('s');
    std::tie(heads, head_stride) = axis('h');
    std::tie(size, element_stride) = axis('d');
    sixteen_stride = 16 * element_stride;
    if (order.find('x') != std::string_view::npos) {
      size *= axis('x').first;
      sixteen_stride = axis('x').second;
    }
  }

  // The tensor of keys, or of values, in the layout that the key `cache_layout` names.
  static PagedCodes cache(const Call& call, const std::string& name, bool keys) {
    const int layout = call.choice("cache_layout", {"nhd", "hnd", "classic"});
    return {call, name, layout == 0 ? "bshd" : layout == 1 ? "bhsd" : keys ? "bhxsd" : "bhds"};
  }

  [[nodiscard]] FP8CHECK_DEVICE uint8_t* token(int64_t block, int64_t slot, int64_t head) const {
    return data + block * block_stride + slot * slot_stride + head * head_stride;
  }
  [[nodiscard]] FP8CHECK_DEVICE int64_t element(int64_t d) const {
    return (d >> 4) * sixteen_stride + (d & 15) * element_stride;
  }
};

// Scales by sequence and head. Heads may share one in groups.
struct HeadScales {
  Matrix values;
  int64_t heads;

  HeadScales(const Call& call, const std::string& name, int64_t head_count)
      : values(call.floats(name)), heads(head_count) {
    if (call.rank(name) < 2) values = values.transposed();
  }

  FP8CHECK_DEVICE float operator()(int64_t sequence, int64_t head) const {
    return values.load(values.rows == 1 ? 0 : sequence, head / (heads / values.columns));
  }
};

struct Integers {
  Matrix values{};  // with no data, each is `otherwise`
  int64_t otherwise;

  Integers(const Call& call, const std::string& name, int64_t if_absent) : otherwise(if_absent) {
    if (call.has(name)) values = call.matrix(name);
  }

  FP8CHECK_DEVICE int64_t operator()(int64_t row, int64_t column) const {
    if (values.data == nullptr) return otherwise;
    const uint8_t* at = values.at(row, column);
    return values.format == Format::int32 ? read<int32_t>(at) : read<int64_t>(at);
  }
};

}  // namespace fp8check::device
