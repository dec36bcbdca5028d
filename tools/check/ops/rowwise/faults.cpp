#include "ops/rowwise/faults.h"

#include <fmt/format.h>

#include <numbers>
#include <numeric>

#include "core/random_data.h"
#include "core/tensors.h"

namespace fp8check {
namespace {

using enum FaultKind;

float rounded_in(Dtype dtype, float x) {
  return dtype == Dtype::f32 ? x : static_cast<float>(round_to(dtype, x));
}

struct Norm {
  // Any of these is legal.
  size_t lanes = 256;  // each has a running sum, and they are added by halves
  bool fused = false, divides = false;
  int root_error = 0;  // in ULPs

  // Changing any of these is a fault.
  Dtype squares = Dtype::f32, sums = Dtype::f32, factor = Dtype::f32;
  std::function<bool(int64_t k, int64_t length)> misses{};
  std::function<int64_t(int64_t length)> divisor{};
  std::function<float(float mean, float eps)> root{};
  std::function<float(const std::vector<double>& weight, size_t k)> weight{};
  bool centres = false, adds_residual = true;

  [[nodiscard]] float sum_of_squares(const std::vector<double>& z) const {
    std::vector<float> partial(lanes);
    for (int64_t k = 0; k < std::ssize(z); ++k) {
      if (misses && misses(k, std::ssize(z))) continue;
      const auto x = static_cast<float>(z[k]);
      float& sum = partial[k % lanes];
      sum = rounded_in(sums, fused ? std::fma(x, x, sum) : sum + rounded_in(squares, x * x));
    }
    for (size_t half = lanes / 2; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i) partial[i] += partial[i + half];
    }
    return partial.front();
  }

  Factors operator()(const RowCase& inputs, const RowForm& form, int64_t row) const {
    std::vector<double> z =
        adds_residual ? inputs.sums(row, form.rounds_residual) : values_in(inputs.tensor("x"), row);
    const int64_t length = std::ssize(z);
    if (centres) {
      const double mean = std::accumulate(z.begin(), z.end(), 0.0) / static_cast<double>(length);
      for (double& x : z) x -= mean;
    }
    const auto count = static_cast<float>(divisor ? divisor(length) : length);
    const float mean = divides ? sum_of_squares(z) / count : sum_of_squares(z) * (1 / count);
    const auto eps = static_cast<float>(inputs.eps);
    const float size = (root ? root(mean, eps) : std::sqrt(mean + eps)) *
                       (1 + static_cast<float>(root_error) * 0x1p-23F);
    const float inverse = rounded_in(factor, 1 / size);
    const std::vector<double> weights = values_in(inputs.tensor("weight"), 0);
    Factors factors;
    for (size_t k = 0; k < z.size(); ++k) {
      const auto x = static_cast<float>(z[k]);
      factors.emplace_back(divides ? x / size : x * inverse,
                           weight ? weight(weights, k) : static_cast<float>(weights[k]));
    }
    return factors;
  }
};

RowFactors random_norm(Random& random, std::string& description) {
  Norm norm{one_of<size_t>(random, {1, 32, 64, 256, 1024}), random.below(2) == 0,
            random.below(2) == 0, random.between(-1, 1)};
  description = fmt::format("{} lanes, FMA {}, dividing {}, a root off by {}", norm.lanes,
                            norm.fused, norm.divides, norm.root_error);
  return norm;
}

Faults<RowKernel> norm_faults(const RowCase& contract) {
  Faults<RowKernel> faults;
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       const Norm& norm) {
    faults.emplace_back(kind, id, description, &RowKernel::factors, norm);
  };
  FaultKind kind = eps_misplaced;
  add(kind, "outside", "eps is outside the root",
      {.root = [](float mean, float eps) { return std::sqrt(mean) + eps; }});
  add(kind, "floor", "eps is a floor",
      {.root = [](float mean, float eps) { return std::sqrt(std::max(mean, eps)); }});
  add(kind, "high", "eps is 1% high",
      {.root = [](float mean, float eps) { return std::sqrt(mean + 1.01F * eps); }});
  for (const float other : {0.0F, 1e-5F, 1e-6F, 1e-8F}) {
    if (other == static_cast<float>(contract.eps)) continue;
    add(kind, fmt::to_string(other), fmt::format("eps is {}", other),
        {.root = [other](float mean, float) { return std::sqrt(mean + other); }});
  }

  kind = sum_wrong_set;
  add(kind, "last", "the sum misses the last element",
      {.misses = [](int64_t k, int64_t length) { return k + 1 == length; }});
  add(kind, "first", "the sum misses the first element",
      {.misses = [](int64_t k, int64_t) { return k == 0; }});
  for (const int64_t tile : {16, 256}) {
    add(kind, fmt::format("past-{}", tile),
        fmt::format("the sum misses what is left after whole tiles of {}", tile),
        {.misses = [tile](int64_t k, int64_t length) { return k >= length / tile * tile; }});
  }
  add(kind, "lane", "the sum misses lane 255 of 256",
      {.misses = [](int64_t k, int64_t) { return k % 256 == 255; }});
  add(divisor_wrong, "less-one", "the mean is over K - 1",
      {.divisor = [](int64_t length) { return length - 1; }});
  add(divisor_wrong, "padded", "the mean is over K padded to a power of two",
      {.divisor = [](int64_t length) {
        return static_cast<int64_t>(std::bit_ceil<uint64_t>(length));
      }});
  add(mean_subtracted, "row", "the row is centred, as in LayerNorm", {.centres = true});

  kind = narrow_intermediate;
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    const std::string name(name_of(narrow));
    add(kind, "squares-" + name, "the squares are " + name, {.squares = narrow});
    add(kind, "root-" + name, "the inverse root is " + name, {.factor = narrow});
  }
  for (const size_t lanes : {1, 32, 256}) {
    add(kind, fmt::format("sums-{}", lanes), fmt::format("{} running sums are bf16", lanes),
        {.lanes = lanes, .sums = Dtype::bf16});
  }

  if (contract.weight_dtype == Dtype::f32 && contract.dtype != Dtype::f32) {
    add(kind, "weight-as-x", "the weight is rounded to the type of x",
        {.weight = [dtype = contract.dtype](const auto& w, size_t k) {
          return rounded_in(dtype, static_cast<float>(w[k]));
        }});
    for (const int bits : {11, 16}) {
      add(kind, fmt::format("weight-{}-bits", bits),
          fmt::format("the weight is cut to {} bits", bits),
          {.weight = [bits](const auto& w, size_t k) {
            return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(w[k])) &
                                        ~0U << (24 - bits));
          }});
    }
  }
  if (contract.dtype != Dtype::f16) {
    add(kind, "weight-f16", "the weight is f16", {.weight = [](const auto& w, size_t k) {
          return rounded_in(Dtype::f16, static_cast<float>(w[k]));
        }});
  }

  kind = weight_misplaced;
  add(kind, "ignored", "the weight is ignored",
      {.weight = [](const auto&, size_t) { return 1.0F; }});
  add(kind, "plus-one", "the weight is 1 + w, as in Gemma",
      {.weight = [](const auto& w, size_t k) { return 1 + static_cast<float>(w[k]); }});
  add(kind, "last", "the last element takes the weight before",
      {.weight = [](const auto& w, size_t k) {
        return static_cast<float>(w[k > 0 && k + 1 == w.size() ? k - 1 : k]);
      }});
  if (contract.has_residual) {
    add(residual_ignored, "norm", "the norm is of x alone", {.adds_residual = false});
  }
  return faults;
}

constexpr float kLog2e = std::numbers::log2e_v<float>;

float silu(float g) { return g / (1 + std::exp(-g)); }

// With a tanh that is good to 11 bits.
float silu_by_tanh(float g) { return g / 2 * (1 + std::tanh(g / 2) * (1 - 0x1p-11F)); }

// The columns of the gate and of `up` for output j of n.
using Halves = std::pair<size_t, size_t> (*)(size_t j, size_t n);

RowFactors kernel_of(
    const std::function<float(float)>& activation,
    Halves halves = [](size_t j, size_t n) { return std::pair(j, n + j); }) {
  return [activation, halves](const RowCase& inputs, const RowForm&, int64_t row) {
    const std::vector<double> x = values_in(inputs.tensor("x"), row);
    Factors factors(x.size() / 2);
    for (size_t j = 0; j < factors.size(); ++j) {
      const auto [gate, up] = halves(j, factors.size());
      factors[j] = {activation(static_cast<float>(x[gate])), static_cast<float>(x[up])};
    }
    return factors;
  };
}

RowFactors random_silu(bool may_use_tanh, Random& random, std::string& description) {
  const float error = 1 + static_cast<float>(random.between(-1, 1)) * 0x1p-23F;
  std::vector<std::pair<const char*, RowFactors>> kernels{
      {"exp and a division", kernel_of(silu)},
      {"f64", kernel_of([](double g) { return static_cast<float>(g / (1 + std::exp(-g))); })},
      {"approximate exp2 and reciprocal", kernel_of([error](float g) {
         return g * (1 / (1 + std::exp2(-g * kLog2e) * error) * error);
       })}};
  if (may_use_tanh) kernels.emplace_back("an 11-bit tanh", kernel_of(silu_by_tanh));
  const auto& [words, factors] = one_of(random, kernels);
  description = words;
  return factors;
}

Faults<RowKernel> silu_faults(const RowCase& contract) {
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
      [](float g) { return g / (1 + std::exp2(-g * rounded_in(Dtype::bf16, kLog2e))); });
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    const std::string name(name_of(narrow));
    add(kind, "sigmoid-" + name, "the sigmoid is " + name,
        [narrow](float g) { return g * rounded_in(narrow, 1 / (1 + std::exp(-g))); });
    add(kind, "exp-" + name, "the exponential is " + name,
        [narrow](float g) { return g / (1 + rounded_in(narrow, std::exp(-g))); });
  }
  if (contract.dtype != Dtype::f16) {
    faults.emplace_back(kind, "up-f16", "the second half is f16", &RowKernel::factors,
                        [](const RowCase& inputs, const RowForm& form, int64_t row) {
                          Factors factors = kernel_of(silu)(inputs, form, row);
                          for (auto& [f, up] : factors) up = rounded_in(Dtype::f16, up);
                          return factors;
                        });
  }
  if (!contract.may_use_tanh) add(kind, "tanh", "it uses an 11-bit tanh", silu_by_tanh);
  return faults;
}

}  // namespace

RowFactors plain_factors(const RowCase& contract) {
  return contract.is_norm ? Norm{} : kernel_of(silu);
}

RowFactors right_factors(const RowCase& contract, Random& random, std::string& description) {
  return contract.is_norm ? random_norm(random, description)
                          : random_silu(contract.may_use_tanh, random, description);
}

Faults<RowKernel> row_faults(const RowCase& contract) {
  Faults<RowKernel> all = contract.is_norm ? norm_faults(contract) : silu_faults(contract);
  if (contract.quant) return all;
  all.emplace_back(truncation, "out", "it truncates", &RowKernel::rounding, Rounding::toward_zero);
  all.emplace_back(ties_away, "out", "ties go away from zero", &RowKernel::rounding,
                   Rounding::nearest_away);
  return all;
}

void RowKernel::run(Case& filled) const {
  const RowCase inputs(filled);
  const Dtype last = form.rounds == Rounds::none ? Dtype::f32 : form.dtype;
  const Tensor values = inputs.by_row(inputs.value_dtype(), [&](int64_t row) {
    std::vector<double> products;
    for (auto [f, w] : factors(inputs, form, row)) {
      if (form.rounds == Rounds::each) f = rounded_in(form.dtype, f);
      products.push_back(decode(last, encode(last, f * w, rounding, Overflow::ieee)));
    }
    return products;
  });
  inputs.operation.store(filled, values, [&](Case& part) { quantizer.value().run(part); });
}

}  // namespace fp8check
