#include <fmt/format.h>

#include <numbers>

#include "core/random_data.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/faults.h"

namespace fp8check {
namespace {

constexpr float kLog2e = std::numbers::log2e_v<float>;

float silu(float g) { return g / (1 + std::exp(-g)); }

// With a tanh that is good to 11 bits.
float silu_by_tanh(float g) { return g / 2 * (1 + std::tanh(g / 2) * (1 - 0x1p-11F)); }

// The columns of the gate and of `up` for output j of n.
using Halves = std::pair<size_t, size_t> (*)(size_t j, size_t n);

RowFactors kernel_of(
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

RowFactors plain_silu() { return kernel_of(silu); }

RowFactors random_silu(const RowForm& form, Random& random, std::string& description) {
  const float error = 1 + static_cast<float>(random.between(-1, 1)) * 0x1p-23F;
  std::vector<std::pair<const char*, RowFactors>> kernels{
      {"exp and a division", plain_silu()},
      {"f64", kernel_of([](double g) { return static_cast<float>(g / (1 + std::exp(-g))); })},
      {"approximate exp2 and reciprocal", kernel_of([error](float g) {
         return g * (1 / (1 + std::exp2(-g * kLog2e) * error) * error);
       })}};
  if (form.tanh) kernels.emplace_back("an 11-bit tanh", kernel_of(silu_by_tanh));
  const auto& [words, factors] = one_of(random, kernels);
  description = words;
  return factors;
}

Faults<RowKernel> silu_faults(const Case& contract) {
  using enum FaultKind;
  Faults<RowKernel> faults;
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       const std::function<float(float)>& activation) {
    faults.emplace_back(kind, id, description, &RowKernel::factors, kernel_of(activation));
  };
  const auto placing = [&](const char* id, const char* description, Halves halves) {
    faults.emplace_back(halves_misplaced, id, description, &RowKernel::factors,
                        kernel_of(silu, halves));
  };
  placing("swapped", "the gate is the second half",
          [](size_t j, size_t n) { return std::pair(n + j, j); });
  placing("interleaved", "the halves are interleaved",
          [](size_t j, size_t) { return std::pair(2 * j, 2 * j + 1); });
  placing("aligned", "the second half starts at a multiple of 16",
          [](size_t j, size_t n) { return std::pair(j, n / 16 * 16 + j); });

  FaultKind kind = activation_wrong;
  add(kind, "gelu", "it is GELU",
      [](float g) { return g / 2 * std::erfc(-g / std::numbers::sqrt2_v<float>); });
  add(kind, "quick-gelu", "the sigmoid is of 1.702 g",
      [](float g) { return g / (1 + std::exp(-1.702F * g)); });
  add(kind, "sigmoid", "it is the sigmoid alone", [](float g) { return 1 / (1 + std::exp(-g)); });
  for (const float limit : {7.0F, 10.0F}) {
    add(kind, fmt::format("clamp-{}", limit), fmt::format("the gate is clamped at {}", limit),
        [limit](float g) { return silu(std::min(g, limit)); });
  }
  add(kind, "cutoff", "gates under -16 give zero",
      [](float g) { return g < -16 ? -0.0F : silu(g); });
  add(exp_overflow, "sigmoid", "the sigmoid is e^g / (1 + e^g)",
      [](float g) { return g * (std::exp(g) / (1 + std::exp(g))); });

  kind = narrow_intermediate;
  add(kind, "log2e", "log2(e) is bf16",
      [](float g) { return g / (1 + std::exp2(-g * rounded(Dtype::bf16, kLog2e))); });
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    const std::string name(name_of(narrow));
    add(kind, "sigmoid-" + name, "the sigmoid is " + name,
        [narrow](float g) { return g * rounded(narrow, 1 / (1 + std::exp(-g))); });
    add(kind, "exp-" + name, "the exponential is " + name,
        [narrow](float g) { return g / (1 + rounded(narrow, std::exp(-g))); });
  }
  if (contract.keys.at("sigmoid") != "tanh")
    add(kind, "tanh", "it uses an 11-bit tanh", silu_by_tanh);
  return faults;
}

}  // namespace fp8check
