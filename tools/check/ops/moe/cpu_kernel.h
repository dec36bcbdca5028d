// A mixture of experts on the CPU, in plain f32, with places for faults.
#pragma once

#include "ops/gemm/cpu_kernel.h"
#include "ops/moe/operation.h"
#include "ops/quant/cpu_kernel.h"

namespace fp8check {

struct MoeKernel {
  // A fault between the products, or after them.
  enum class Hook : uint8_t {
    none,
    halves_swapped,
    activation_unrounded,
    weight_on_other_product,
    weight_after_rounding,  // of the first product
    weight_rounded
  };
  // One of a token's choices.
  struct Route {
    int64_t expert;
    float weight;  // with 0, the expert is skipped
    int64_t scales_of = expert;
  };

  std::array<GemmKernel, 2> products;
  size_t variant = 0;                   // of the recipe, modulo their number
  bool descending = false;              // the order in which a token's results are added
  bool by_exp2 = false;                 // the SiLU
  int64_t slice = kMoeBlock;            // of I, if the results are added in slices
  std::function<void(Moe&)> misread{};  // what it takes its contract for
  std::array<QuantHooks, 2> quantizers{};
  // Where this holds, a token's products with that expert are those of `other_products`.
  std::function<bool(int64_t token, int64_t expert)> takes_others{};
  std::array<GemmKernel, 2> other_products = products;
  Hook hook = Hook::none;
  Rounding rounding = Rounding::nearest_even;  // of the weighted results
  // Changes the route in one slot. `place` counts the earlier routes to the same expert.
  std::function<void(Route&, const Moe&, int64_t token, int64_t slot, int64_t place)> reroute{};

  // The output's rows for `count` tokens, from `first` on.
  [[nodiscard]] Tensor run(Moe layer, int64_t first, int64_t count) const;
  void run(Case& filled) const;
};

}  // namespace fp8check
