// Keys or values, kept in blocks of slots. A slot holds one token's codes for every head.
#pragma once

#include "fp8check/tensor.h"

namespace fp8check {

class Cache {
 public:
  enum class Layout : uint8_t {
    nhd,        // [blocks, page, heads, D]; a plain [B, Sk, heads, D] has one block a sequence
    hnd,        // [blocks, heads, page, D]
    classic_k,  // [blocks, heads, D/16, page, 16]
    classic_v   // [blocks, heads, D, page]
  };
  struct Size {
    int64_t blocks, page, heads, d;
    bool operator==(const Size&) const = default;
  };
  static constexpr int64_t kChunk = 16;

  static Shape shape_of(Layout layout, const Size& size);

  // `codes` has one byte an element, and the rank of its layout. It is contiguous, or in nhd and
  // hnd a view of the first elements of each head of a wider cache.
  Cache(Tensor codes, Layout layout);

  [[nodiscard]] Dtype dtype() const { return codes_.dtype(); }
  [[nodiscard]] const Size& size() const { return size_; }
  [[nodiscard]] int64_t position_stride() const { return position_stride_; }

  // The same bytes and size, taken for another layout.
  [[nodiscard]] Cache read_as(Layout layout) const {
    return {codes_.view(dtype(), shape_of(layout, size_)), layout};
  }

  // Element d of a head is at start_of(...) + place_of(d). A slot is block * page + position.
  [[nodiscard]] int64_t start_of(int64_t slot, int64_t head) const {
    return slot / size_.page * block_stride_ + slot % size_.page * position_stride_ +
           head * head_stride_;
  }
  [[nodiscard]] int64_t place_of(int64_t d) const {
    return d / kChunk * chunk_stride_ + d % kChunk * element_stride_;
  }
  // Whether a head's codes lie one after another.
  [[nodiscard]] bool has_whole_heads() const {
    return chunk_stride_ == kChunk && element_stride_ == 1;
  }
  // A head's codes in order: where they lie, or else as a copy in `spare`, which has room for them.
  [[nodiscard]] const uint8_t* head_at(int64_t start, uint8_t* spare) const;
  // Copies a head's consecutive codes to their places after `start`, in a cache like this one.
  void put(const std::byte* head, std::byte* start) const;

  [[nodiscard]] uint8_t code(int64_t index) const {
    return static_cast<uint8_t>(codes_.data()[index]);
  }
  void prefetch(int64_t index) const { __builtin_prefetch(codes_.data() + index); }

 private:
  Tensor codes_;
  Size size_{};
  int64_t block_stride_ = 0, head_stride_ = 0, position_stride_ = 0;
  int64_t chunk_stride_ = kChunk, element_stride_ = 1;
};

}  // namespace fp8check
