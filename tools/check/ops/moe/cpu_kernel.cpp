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
  Run(const MoeKernel& kernel, const Moe& layer, bool takes_others = false)
      : kernel_(kernel),
        layer_(layer),
        products_(takes_others ? kernel.other_products : kernel.products) {}

  [[nodiscard]] float rounded_if(bool wanted, float x,
                                 Rounding rounding = Rounding::nearest_even) const {
    const Dtype dtype = layer_.x.dtype();
    return wanted ? static_cast<float>(decode(dtype, encode(dtype, x, rounding, Overflow::ieee)))
                  : x;
  }

  // One expert's weighted results over each slice of I, with a row for each entry.
  [[nodiscard]] std::vector<std::vector<float>> results(int64_t expert, int64_t scales_of,
                                                        const std::vector<Entry>& entries) const {
    const int64_t inner = layer_.w2[expert].codes.shape()[1];
    std::vector<int64_t> tokens(entries.size());
    std::ranges::transform(entries, tokens.begin(), &Entry::token);
    const std::vector<float> halves =
        project(0, product(0, gather(layer_.x, 0, tokens), expert, scales_of), entries);
    Tensor activations(Dtype::f32, {std::ssize(entries), inner});
    for (int64_t i = 0; i < activations.size(); ++i) {
      const int64_t gate = i / inner * 2 * inner + i % inner;
      activations.set_value(i, activation(halves[gate], halves[gate + inner]));
    }
    const Gemm whole = product(1, activations, expert, scales_of);
    const int64_t slice = form_.sum == MoeRoundings::Sum::atomic_slices ? kernel_.slice : inner;
    std::vector<std::vector<float>> slices;
    for (int64_t first = 0; first < inner; first += slice) {
      Gemm part = whole;
      part.a.codes = Tensor(whole.a.codes.dtype(), activations.shape());
      for (int64_t at = first; at < activations.size(); at += inner) {
        std::copy_n(whole.a.codes.data() + at, std::min(slice, inner - first),
                    part.a.codes.data() + at);
      }
      slices.push_back(project(1, part, entries));
    }
    return slices;
  }

 private:
  [[nodiscard]] float activation(float gate, float up) const {
    if (kernel_.hook == Hook::halves_swapped) std::swap(gate, up);
    const float silu = kernel_.by_exp2
                           ? gate * (1 / (1 + std::exp2(-gate * std::numbers::log2e_v<float>)))
                           : gate / (1 + std::exp(-gate));
    return rounded_if(
        form_.activation != Rounds::none && kernel_.hook != Hook::activation_unrounded,
        rounded_if(form_.activation == Rounds::each, silu) * up);
  }

  [[nodiscard]] Gemm product(size_t stage, const Tensor& rows, int64_t expert,
                             int64_t scales_of) const {
    const std::vector<Operand>& experts = stage == 0 ? layer_.w1 : layer_.w2;
    const std::vector<Quantizer>& variants = layer_.quantizers[stage].variants;
    const Quantizer& quantizer = variants[kernel_.variant % variants.size()];
    const Blocks groups{rows.shape()[0], rows.shape()[1], 1, kMoeBlock};
    Gemm gemm{kernel_.quantizers[stage].quantize({{rows, layer_.x.dtype(), groups, {}}, quantizer}),
              experts[expert],
              kMoeBlock,
              {},
              {Dtype::f32}};
    gemm.b.scales = experts[scales_of].scales;
    return gemm;
  }

  [[nodiscard]] std::vector<float> project(size_t stage, const Gemm& gemm,
                                           const std::vector<Entry>& entries) const {
    const bool weighs =
        ((stage == 0) == layer_.weights_first) != (kernel_.hook == Hook::weight_on_other_product);
    const bool rounds_first =
        stage == 1 ? form_.unweighted : kernel_.hook == Hook::weight_after_rounding;
    std::vector<float> outputs;
    for (const double sum : products_[stage].sums(gemm)) {
      const float weight = rounded_if(kernel_.hook == Hook::weight_rounded,
                                      weighs ? entries[outputs.size() / gemm.n()].weight : 1);
      const float y = rounded_if(rounds_first, static_cast<float>(sum)) * weight;
      outputs.push_back(stage == 0 ? rounded_if(form_.halves, y)
                                   : rounded_if(form_.weighted, y, kernel_.rounding));
    }
    return outputs;
  }

  const MoeKernel& kernel_;
  const Moe& layer_;
  const std::array<GemmKernel, 2>& products_;
  const MoeRoundings& form_ = layer_.roundings;
};

}  // namespace

Tensor MoeKernel::run(Moe layer, int64_t first, int64_t count) const {
  if (misread) misread(layer);
  const int64_t hidden = layer.x.shape()[1];
  const int64_t topk = layer.ids.shape()[1];
  std::vector<int64_t> loads(layer.w1.size());
  std::map<std::tuple<int64_t, int64_t, bool>, std::vector<Entry>> batches;
  for (int64_t i = 0; i < (first + count) * topk; ++i) {
    Route route{static_cast<int64_t>(layer.ids.code(i)),
                static_cast<float>(layer.weights.value(i))};
    const int64_t place = loads[route.expert]++;
    if (reroute) reroute(route, layer, i / topk, i % topk, place);
    if (i / topk < first || route.weight == 0) continue;
    const bool others = takes_others && takes_others(i / topk, route.expert);
    batches[{route.expert, route.scales_of, others}].push_back({i / topk, i % topk, route.weight});
  }

  const Run steps(*this, layer);
  std::vector<std::vector<float>> terms;  // of each slice
  for (const auto& [batch, entries] : batches) {
    const auto [expert, scales_of, others] = batch;
    const auto slices = Run(*this, layer, others).results(expert, scales_of, entries);
    while (terms.size() < slices.size()) terms.emplace_back(count * topk * hidden);
    for (size_t i = 0; i < slices.size(); ++i) {
      for (size_t row = 0; row < entries.size(); ++row) {
        const Entry& entry = entries[row];
        std::copy_n(&slices[i][row * hidden], hidden,
                    &terms[i][((entry.token - first) * topk + entry.slot) * hidden]);
      }
    }
  }
  Tensor out(layer.x.dtype(), {count, hidden});
  for (int64_t i = 0; i < out.size(); ++i) {
    float sum = 0;
    for (const std::vector<float>& own : terms) {
      for (int64_t step = 0; step < topk; ++step) {
        const int64_t slot = descending ? topk - 1 - step : step;
        sum = steps.rounded_if(layer.roundings.sum != MoeRoundings::Sum::f32,
                               sum + own[(i / hidden * topk + slot) * hidden + i % hidden]);
      }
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
