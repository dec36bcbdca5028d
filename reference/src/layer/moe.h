// The block-scaled mixture of experts, and its bound. docs/bounds.md#moe derives it.
#pragma once

#include <array>
#include <functional>

#include "layer/layer.h"

namespace fp8check {

constexpr int64_t kMoeBlock = 128;

// Where a kernel rounds to T. An expert's result is r, and its routing weight w.
struct MoeRoundings {
  enum class Sum : uint8_t {
    f32,
    atomic,        // a token's results are added in T, in any order
    atomic_slices  // and each may be cut along I at multiples of 128, and rounded slice by slice
  };

  bool halves = true;  // the first product
  Rounds activation = Rounds::each;
  bool unweighted = false;  // r
  bool weighted = true;     // r * w
  Sum sum = Sum::f32;
};

// The quantizer before one of the two products.
struct MoeQuantizer {
  std::vector<Quantizer> variants;  // of its recipe, the reference's first
  double error = 0;                 // the share by which its scale and its factor may be off
};

struct Moe {
  Tensor x;                     // [M,H], whose format is T
  std::vector<Operand> w1, w2;  // for each expert, [2I,H] and [H,I]
  Tensor ids, weights;          // [M,topk]
  std::array<MoeQuantizer, 2> quantizers;
  bool weights_first = false;  // the routing weight goes on the first product
  MoeRoundings roundings{};
  // The expected values hold each step in f32 before they round it to T, and add a token's results
  // in order, as most kernels do. The reference's are rounded once. Both have the same intervals.
  bool steps_in_f32 = false;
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

// [M,H], with a Multiply for w1 and one for w2. The ids must be in range.
std::vector<MoeElement> moe(const Moe& layer, const std::array<Multiply, 2>& products);

}  // namespace fp8check
