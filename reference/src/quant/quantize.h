// Quantization with one scale for each block of a matrix: real = code * scale.
#pragma once

#include <limits>

#include "gemm/gemm.h"
#include "quant/recipe.h"

namespace fp8check {

struct Amax {
  float value = 0;  // over the elements that are not NaN
  bool nan = false;

  void add(float x);
  void add(const Amax& other) { *this = {std::max(value, other.value), nan || other.nan}; }
};

// A block's stored scale, and what is done to its elements before their cast.
struct Scaling {
  float scale;
  float operand;
  bool divides;
  bool any_codes = false;  // the recipe says nothing about codes under this scale
  float prescale = 1;      // div.full first multiplies both its operands by this

  [[nodiscard]] float apply(float x) const {
    return divides ? x / operand : x * prescale * operand;
  }
};

// The codes that an element may have: `expected`, and every value from `low` to `high`.
struct LegalCodes {
  uint32_t expected, low, high;
  bool nan;  // any NaN is legal too

  // One NaN is as good as another, but a zero must have the right sign.
  [[nodiscard]] bool contains(Dtype dtype, uint64_t code) const;
};

// A recipe, for one pair of formats. `out` is FP8 or int8.
class Quantizer {
 public:
  // `amax_limit` caps amax, as vLLM's scale_ub does. `e8m0` says that scales are stored as bytes.
  Quantizer(const Recipe& recipe, Dtype in, Dtype out,
            float amax_limit = std::numeric_limits<float>::infinity(), bool e8m0 = false);

  // The same formats under another recipe.
  [[nodiscard]] Quantizer with(const Recipe& other) const {
    return {other, in_, out_, amax_limit_, e8m0_};
  }

  [[nodiscard]] const Recipe& recipe() const { return recipe_; }
  [[nodiscard]] Dtype out() const { return out_; }
  [[nodiscard]] float range() const { return range_; }  // F
  [[nodiscard]] float limit() const { return limit_; }  // of a scaled value
  [[nodiscard]] uint32_t nan_code() const;

  [[nodiscard]] Scaling scaling(Amax amax) const;
  [[nodiscard]] Scaling given(float scale) const;  // a static scale
  [[nodiscard]] uint32_t code(float x, const Scaling& scaling) const;

  // What the recipe leaves open; docs/bounds.md derives both.
  // The block's scaling, then any others that it may have.
  [[nodiscard]] std::vector<Scaling> legal_scalings(Amax amax) const;
  // Among numbers, both ends rise with x.
  [[nodiscard]] LegalCodes legal_codes(float x, const Scaling& scaling) const;

 private:
  [[nodiscard]] float floored(float amax) const;
  [[nodiscard]] float quotient(float amax) const;
  [[nodiscard]] float power_of_two(float amax) const;
  [[nodiscard]] Scaling inverted(float amax) const;
  [[nodiscard]] Scaling dividing(float scale, float divisor) const;
  [[nodiscard]] uint32_t cast(float scaled) const;

  Recipe recipe_;
  Dtype in_, out_;
  bool e8m0_;
  float amax_limit_, range_, limit_;
};

// How scales cover a matrix. Blocks at the edges are partial. 1x128 blocks are activation groups.
struct Blocks {
  int64_t rows, columns;  // of the matrix
  int64_t height, width;  // of a block
  int64_t down = ceil_div(rows, height), across = ceil_div(columns, width);

  [[nodiscard]] int64_t count() const { return down * across; }
  [[nodiscard]] int64_t block_of(int64_t index) const {
    return index / columns / height * across + index % columns / width;
  }
};

// The scalar model, for a contiguous `x` of f32, bf16 or f16. fast::quantize gives the same bits.
Operand quantize(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks);

// A typical quantizer, for making data: `x` [rows, K] to FP8 or int8, with scales of amax / F. With
// `e8m0` they are rounded up to powers of two. Blocks may be larger than the matrix.
Operand quantize(const Tensor& x, Dtype dtype, int64_t block_rows, int64_t block_columns,
                 bool e8m0 = false);

}  // namespace fp8check
