// Rows that an operand holds more than once. They are found by comparing every byte, so nothing
// about the data is taken on trust.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "gemm/gemm.h"

namespace fp8check::fast {

// Rows are in one class if they have the same codes, and their scales and bias are the same but for
// one power of two.
struct RowClasses {
  std::vector<int64_t> of;    // each row's class
  std::vector<float> factor;  // each row's power of two, over that of its class's least row
  std::vector<int64_t> least, greatest;  // by that power: a row of each class

  [[nodiscard]] int64_t count() const { return std::ssize(least); }
};

struct Repeats {
  RowClasses a, b;

  // Whether any two rows of a class differ.
  [[nodiscard]] bool scaled() const { return a.least != a.greatest || b.least != b.greatest; }
};

// Empty unless the classes have at most a quarter of the output's elements.
std::optional<Repeats> find_repeats(const Gemm& gemm);

// The Gemm of just these rows of `a` and of `b`.
Gemm select(const Gemm& gemm, const std::vector<int64_t>& rows,
            const std::vector<int64_t>& columns);

// If is_exact() holds for every element of the Gemm, the sums of each pair of classes' least rows.
// Any other element's sum is that of its classes times its two factors.
std::optional<std::vector<float>> certified_sums(const Gemm& gemm, const Repeats& repeats);

// Given a sum for each pair of classes, calls visit(some rows of one class, the N sums of that
// class's least row) until it has covered every row, from several threads.
void spread(const Repeats& repeats, const std::vector<float>& sums,
            const std::function<void(std::span<const int64_t>, std::span<const float>)>& visit);

// The output for each pair of classes, if all of the pair's elements have the same code.
std::optional<Tensor> outputs_by_class(const Tensor& out, const Repeats& repeats);

}  // namespace fp8check::fast
