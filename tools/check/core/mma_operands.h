// Reading a case of `mma`, both to judge it and to identify a matrix unit from it.
#pragma once

#include "fast/multiply.h"
#include "fp8check/case.h"
#include "gemm/gemm.h"

namespace fp8check {

// Whether a contract of `mma` has e8m0 block scales.
bool is_scaled(const Case& contract);

// The tensors of a case of `mma`, with the batch dimensions folded into the rows.
struct MmaOperands {
  const Tensor &a, &b, &c;
  const Tensor *a_scale, *b_scale;  // or null
  int64_t m, n, k;
  int64_t rows;  // of a and of c, in all

  explicit MmaOperands(const Case& from);

  [[nodiscard]] static Tensor row_of(const Tensor& tensor, int64_t row);

  // Rows of a, and the rows of b that go with one of them.
  [[nodiscard]] fast::Panel left(int64_t row, int64_t count = 1) const;
  [[nodiscard]] fast::Panel right(int64_t row) const;

  // One row, as a GEMM whose sum stays in the unit and starts from a bias.
  [[nodiscard]] Gemm as_gemm(int64_t row) const;
};

// The output of one chain on this unit.
Tensor chain(const MmaOperands& in, const Unit& unit);

}  // namespace fp8check
