#include "ops/moe/cpu_kernel.h"

#include <cmath>
#include <map>
#include <numbers>

namespace fp8check {
namespace {

using Hook = MoeKernel::Hook;

struct Entry {
  int64_t token, slot;
  float weight;
};

class Run {
 public:
  Run(const MoeKernel& kernel, const Moe& layer) : kernel_(kernel), layer_(layer) {}

  // x rounded to T, unless the kernel has the hook that skips that.
  [[nodiscard]] float rounded(float x, Hook skipped) const {
    return kernel_.hook == skipped ? x : rounded(x);
  }
  [[nodiscard]] float rounded(float x) const {
    return static_cast<float>(round_to(layer_.x.dtype(), x));
  }

  // One expert's weighted results, a row for each entry.
  [[nodiscard]] std::vector<float> results(int64_t expert, int64_t scales_of,
                                           const std::vector<Entry>& entries) const {
    const int64_t inner = layer_.w2[expert].codes.shape()[1];
    std::vector<int64_t> tokens(entries.size());
    std::ranges::transform(entries, tokens.begin(), &Entry::token);
    const std::vector<float> halves =
        project(0, gather(layer_.x, 0, tokens), expert, scales_of, entries);
    Tensor activations(Dtype::f32, {std::ssize(entries), inner});
    for (int64_t i = 0; i < activations.size(); ++i) {
      const int64_t gate = i / inner * 2 * inner + i % inner;
      activations.set_value(i, activation(halves[gate], halves[gate + inner]));
    }
    return project(1, activations, expert, scales_of, entries);
  }

 private:
  [[nodiscard]] float activation(float gate, float up) const {
    if (kernel_.hook == Hook::halves_swapped) std::swap(gate, up);
    const float silu = kernel_.by_exp2
                           ? gate * (1 / (1 + std::exp2(-gate * std::numbers::log2e_v<float>)))
                           : gate / (1 + std::exp(-gate));
    return rounded(rounded(silu, Hook::silu_unrounded) * up, Hook::activation_unrounded);
  }

  [[nodiscard]] std::vector<float> project(size_t stage, const Tensor& rows, int64_t expert,
                                           int64_t scales_of,
                                           const std::vector<Entry>& entries) const {
    const std::vector<Operand>& experts = stage == 0 ? layer_.w1 : layer_.w2;
    const Quantizer& quantizer = layer_.quantizers[kernel_.variant % layer_.quantizers.size()];
    const Blocks groups{rows.shape()[0], rows.shape()[1], 1, kMoeBlock};
    Gemm gemm{kernel_.quantizers[stage].quantize({{rows, layer_.x.dtype(), groups, {}}, quantizer}),
              experts[expert],
              kMoeBlock,
              {},
              {Dtype::f32}};
    gemm.b.scales = experts[scales_of].scales;
    const bool weighs =
        ((stage == 0) == layer_.weights_first) != (kernel_.hook == Hook::weight_on_other_product);
    const Hook skipped = stage == 0 ? Hook::halves_unrounded : Hook::results_unrounded;
    std::vector<float> outputs;
    for (const double sum : kernel_.products[stage].sums(gemm)) {
      float weight = weighs ? entries[outputs.size() / gemm.n()].weight : 1;
      if (kernel_.hook == Hook::weight_rounded) weight = rounded(weight);
      const auto held = static_cast<float>(sum);
      const bool late = kernel_.hook == Hook::weight_after_rounding;
      outputs.push_back(rounded((late ? rounded(held) : held) * weight, skipped));
    }
    return outputs;
  }

  const MoeKernel& kernel_;
  const Moe& layer_;
};

}  // namespace

Tensor MoeKernel::run(const Moe& layer, int64_t first, int64_t count) const {
  const int64_t hidden = layer.x.shape()[1];
  const int64_t topk = layer.ids.shape()[1];
  std::vector<int64_t> loads(layer.w1.size());
  std::map<std::pair<int64_t, int64_t>, std::vector<Entry>> batches;
  for (int64_t i = 0; i < (first + count) * topk; ++i) {
    Route route{static_cast<int64_t>(layer.ids.code(i)),
                static_cast<float>(layer.weights.value(i))};
    const int64_t place = loads[route.expert]++;
    if (reroute) reroute(route, layer, i / topk, i % topk, place);
    if (i / topk < first || route.weight == 0) continue;
    batches[{route.expert, route.scales_of}].push_back({i / topk, i % topk, route.weight});
  }

  const Run steps(*this, layer);
  std::vector<float> terms(count * topk * hidden);
  for (const auto& [weights, entries] : batches) {
    const std::vector<float> results = steps.results(weights.first, weights.second, entries);
    for (size_t row = 0; row < entries.size(); ++row) {
      const Entry& entry = entries[row];
      std::copy_n(&results[row * hidden], hidden,
                  &terms[((entry.token - first) * topk + entry.slot) * hidden]);
    }
  }
  Tensor out(layer.x.dtype(), {count, hidden});
  for (int64_t i = 0; i < out.size(); ++i) {
    float sum = 0;
    for (int64_t step = 0; step < topk; ++step) {
      const int64_t slot = descending ? topk - 1 - step : step;
      sum += terms[(i / hidden * topk + slot) * hidden + i % hidden];
      if (hook == Hook::narrow_total) sum = steps.rounded(sum);
    }
    out.set_value(i, sum);
  }
  return out;
}

void MoeKernel::run(Case& filled) const {
  const Moe layer = layer_of(filled);
  const Tensor rows = run(layer, 0, layer.x.shape()[0]);
  std::copy_n(rows.data(), rows.size() * size_of(rows.dtype()), filled.tensors.at("out").data());
}

}  // namespace fp8check
