#include "ops/moe/oracle.h"

#include "core/contract.h"
#include "ops/gemm/reference.h"
#include "ops/moe/tensors.h"
#include "oracle/layer.h"
#include "oracle/oracle.h"

namespace fp8check {

// A unit's sums are not the exact ones, so they are taken from its model once the oracle has
// confirmed them. The quantizer has its own golden files.
bool moe_agrees_with_oracle(const Case& computed) {
  const Moe layer = layer_of(computed);
  const Unit unit = default_unit(moe_product_contract(computed));
  const Tensor& out = computed.tensors.at("out");
  const int64_t hidden = out.shape()[1];
  const int64_t topk = layer.ids.shape()[1];
  const auto rounded = [&](const std::vector<std::pair<double, double>>& products) {
    return oracle::decode(out.dtype(),
                          oracle::sum_of_products(out.dtype(), products, Rounding::nearest_even));
  };
  bool agrees = true;
  const auto project = [&](const Tensor& row, const Operand& weights, double factor) {
    const Operand codes = quantize(row, layer.quantizers.front(), {1, row.size(), 1, kMoeBlock});
    const Gemm gemm{codes, weights, kMoeBlock, {}, {Dtype::f32}};
    Tensor sums(Dtype::f32, {1, gemm.n()});
    compute_gemm(gemm, unit, sums);
    agrees = agrees && gemm_agrees_with_oracle(gemm, unit, sums);
    std::vector<double> results(gemm.n());
    for (int64_t j = 0; j < gemm.n(); ++j) results[j] = rounded({{sums.value(j), factor}});
    return results;
  };

  for (int64_t token = 0; token < out.shape()[0]; ++token) {
    Tensor x(out.dtype(), {1, hidden});
    for (int64_t k = 0; k < hidden; ++k) x.set_code(k, layer.x.code(token * hidden + k));
    std::vector<std::vector<std::pair<double, double>>> terms(hidden);
    for (int64_t choice = token * topk; choice < (token + 1) * topk; ++choice) {
      const uint64_t expert = layer.ids.code(choice);
      const double weight = layer.weights.value(choice);
      const auto halves = project(x, layer.w1[expert], layer.weights_first ? weight : 1);
      const int64_t inner = std::ssize(halves) / 2;
      Tensor activations(out.dtype(), {1, inner});
      for (int64_t j = 0; j < inner; ++j) {
        const double silu = rounded({{oracle::silu(halves[j]), 1}});
        activations.set_value(j, rounded({{silu, halves[inner + j]}}));
      }
      const auto results = project(activations, layer.w2[expert], layer.weights_first ? 1 : weight);
      for (int64_t k = 0; k < hidden; ++k) terms[k].emplace_back(results[k], 1);
    }
    for (int64_t k = 0; k < hidden; ++k) {
      if (out.value(token * hidden + k) != rounded(terms[k])) return false;
    }
  }
  return agrees;
}

}  // namespace fp8check
