#include <fmt/format.h>

#include <numbers>

#include "core/random_data.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "ops/quant/mutants.h"
#include "ops/rowwise/faults.h"

namespace fp8check {
namespace {

constexpr float kLog2e = std::numbers::log2e_v<float>;

float silu(float g) { return g / (1 + std::exp(-g)); }

// With a tanh that is good to 11 bits.
float silu_by_tanh(float g) { return g / 2 * (1 + std::tanh(g / 2) * (1 - 0x1p-11F)); }

// The columns of the gate and of `up` for output j of n.
using Halves = std::pair<size_t, size_t> (*)(size_t j, size_t n);

RowKernel kernel_of(
    const std::function<float(float)>& activation,
    Halves halves = [](size_t j, size_t n) { return std::pair(j, n + j); }) {
  return [activation, halves](const Case& inputs, const RowForm&, int64_t row) {
    const std::vector<double> x = values_in(inputs.tensors.at("x"), row);
    std::vector<std::pair<float, float>> factors(x.size() / 2);
    for (size_t j = 0; j < factors.size(); ++j) {
      const auto [gate, up] = halves(j, factors.size());
      factors[j] = {activation(static_cast<float>(x[gate])), static_cast<float>(x[up])};
    }
    return factors;
  };
}

}  // namespace

RowKernel plain_silu() { return kernel_of(silu); }

RowFault random_silu(const RowForm& form, Random& random) {
  const float error = 1 + static_cast<float>(random.between(-1, 1)) * 0x1p-23F;
  std::vector<RowFault> kernels{
      {"", "exp and a division", plain_silu()},
      {"", "f64", kernel_of([](double g) { return static_cast<float>(g / (1 + std::exp(-g))); })},
      {"", "approximate exp2 and reciprocal", kernel_of([error](float g) {
         return g * (1 / (1 + std::exp2(-g * kLog2e) * error) * error);
       })}};
  if (form.tanh) kernels.push_back({"", "an 11-bit tanh", kernel_of(silu_by_tanh)});
  return one_of(random, kernels);
}

std::vector<RowFault> silu_faults(const Case& contract) {
  std::vector<RowFault> faults;
  const auto add = [&](const char* kind, const std::string& how, const auto& activation) {
    faults.push_back({kind, how, kernel_of(activation)});
  };
  const auto placing = [&](const char* how, Halves halves) {
    faults.push_back({"halves-misplaced", how, kernel_of(silu, halves)});
  };
  placing("the gate is the second half", [](size_t j, size_t n) { return std::pair(n + j, j); });
  placing("the halves are interleaved",
          [](size_t j, size_t) { return std::pair(2 * j, 2 * j + 1); });
  placing("the second half starts at a multiple of 16",
          [](size_t j, size_t n) { return std::pair(j, n / 16 * 16 + j); });

  const char* kind = "activation-wrong";
  add(kind, "it is GELU",
      [](float g) { return g / 2 * std::erfc(-g / std::numbers::sqrt2_v<float>); });
  add(kind, "the sigmoid is of 1.702 g", [](float g) { return g / (1 + std::exp(-1.702F * g)); });
  add(kind, "it is the sigmoid alone", [](float g) { return 1 / (1 + std::exp(-g)); });
  for (const float limit : {7.0F, 10.0F}) {
    add(kind, fmt::format("the gate is clamped at {}", limit),
        [limit](float g) { return silu(std::min(g, limit)); });
  }
  add(kind, "gates under -16 give zero", [](float g) { return g < -16 ? -0.0F : silu(g); });
  add("exp-overflow", "the sigmoid is e^g / (1 + e^g)",
      [](float g) { return g * (std::exp(g) / (1 + std::exp(g))); });

  kind = "narrow-intermediate";
  add(kind, "log2(e) is bf16",
      [](float g) { return g / (1 + std::exp2(-g * rounded(Dtype::bf16, kLog2e))); });
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    add(kind, fmt::format("the sigmoid is {}", name_of(narrow)),
        [narrow](float g) { return g * rounded(narrow, 1 / (1 + std::exp(-g))); });
    add(kind, fmt::format("the exponential is {}", name_of(narrow)),
        [narrow](float g) { return g / (1 + rounded(narrow, std::exp(-g))); });
  }
  if (contract.keys.at("sigmoid") != "tanh") add(kind, "it uses an 11-bit tanh", silu_by_tanh);
  return faults;
}

}  // namespace fp8check
