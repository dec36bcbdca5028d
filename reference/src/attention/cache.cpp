#include "attention/cache.h"

#include <algorithm>
#include <utility>

namespace fp8check {

Shape Cache::shape_of(Layout layout, const Size& size) {
  const auto [blocks, page, heads, d] = size;
  if (layout == Layout::nhd) return {blocks, page, heads, d};
  if (layout == Layout::hnd) return {blocks, heads, page, d};
  if (layout == Layout::classic_k) return {blocks, heads, d / kChunk, page, kChunk};
  return {blocks, heads, d, page};
}

Cache::Cache(Tensor codes, Layout layout) : codes_(std::move(codes)) {
  const Shape& shape = codes_.shape();
  const Shape& strides = codes_.strides();
  const size_t page_axis = layout == Layout::nhd ? 1 : layout == Layout::hnd ? 2 : 3;
  const size_t head_axis = layout == Layout::nhd ? 2 : 1;
  size_ = {shape[0], shape[page_axis], shape[head_axis], shape[3]};
  block_stride_ = strides[0];
  position_stride_ = strides[page_axis];
  head_stride_ = strides[head_axis];
  if (layout == Layout::classic_k) {
    size_.d = shape[2] * kChunk;
    chunk_stride_ = strides[2];
  } else if (layout == Layout::classic_v) {
    size_.d = shape[2];
    element_stride_ = strides[2];
    chunk_stride_ = kChunk * strides[2];
  }
}

const uint8_t* Cache::head_at(int64_t start, uint8_t* spare) const {
  const auto* first = reinterpret_cast<const uint8_t*>(codes_.data()) + start;
  if (has_whole_heads()) return first;
  for (int64_t d = 0; d < size_.d; ++d) spare[d] = first[place_of(d)];
  return spare;
}

void Cache::put(const std::byte* head, std::byte* start) const {
  if (has_whole_heads()) {
    std::copy_n(head, size_.d, start);
  } else {
    for (int64_t d = 0; d < size_.d; ++d) start[place_of(d)] = head[d];
  }
}

}  // namespace fp8check
