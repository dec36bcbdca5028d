// The block-scaled mixture of experts, and its bound. docs/layer.md derives it.
#pragma once

#include <functional>

#include "layer/layer.h"

namespace fp8check {

constexpr int64_t kMoeBlock = 128;

struct Moe {
  Tensor x;                           // [M,H], whose format is T
  std::vector<Operand> w1, w2;        // for each expert, [2I,H] and [H,I]
  Tensor ids, weights;                // [M,topk]
  std::vector<Quantizer> quantizers;  // the recipe's variants, the reference's first
  bool weights_first = false;         // the routing weight goes on the first product
};

struct ProductSum {
  Interval range;
  bool exact_runs = false;  // the interval counts on no unit losing a bit of these very codes
};

// The sums of a Gemm, row-major and before any rounding.
using Multiply = std::function<std::vector<ProductSum>(const Gemm&)>;

// Every sum that a legal schedule can give.
std::vector<ProductSum> legal_sums(const Gemm& gemm);

struct MoeElement {
  Interval out;
  double noise;  // no limit: the size of the error if every doubtful code were a step away
};

// [M,H]. The ids must be in range.
std::vector<MoeElement> moe(const Moe& layer, const Multiply& multiply);

}  // namespace fp8check
