#include <fmt/format.h>

#include <bit>
#include <numeric>

#include "core/contract.h"
#include "core/random_data.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/faults.h"

namespace fp8check {
namespace {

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
      sum = rounded(sums, fused ? std::fma(x, x, sum) : sum + rounded(squares, x * x));
    }
    for (size_t half = lanes / 2; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i) partial[i] += partial[i + half];
    }
    return partial.front();
  }

  std::vector<std::pair<float, float>> operator()(const Case& inputs, const RowForm& form,
                                                  int64_t row) const {
    std::vector<double> z = adds_residual ? sums_in(inputs, row, form.rounds_residual)
                                          : values_in(inputs.tensors.at("x"), row);
    const int64_t length = std::ssize(z);
    if (centres) {
      const double mean = std::accumulate(z.begin(), z.end(), 0.0) / static_cast<double>(length);
      for (double& x : z) x -= mean;
    }
    const auto count = static_cast<float>(divisor ? divisor(length) : length);
    const float mean = divides ? sum_of_squares(z) / count : sum_of_squares(z) * (1 / count);
    const auto eps = static_cast<float>(eps_of(inputs));
    const float size = (root ? root(mean, eps) : std::sqrt(mean + eps)) *
                       (1 + static_cast<float>(root_error) * 0x1p-23F);
    const float inverse = rounded(factor, 1 / size);
    const std::vector<double> weights = values_in(inputs.tensors.at("weight"), 0);
    std::vector<std::pair<float, float>> factors;
    for (size_t k = 0; k < z.size(); ++k) {
      const auto x = static_cast<float>(z[k]);
      factors.emplace_back(divides ? x / size : x * inverse,
                           weight ? weight(weights, k) : static_cast<float>(weights[k]));
    }
    return factors;
  }
};

}  // namespace

RowFactors plain_norm() { return Norm{}; }

RowFactors random_norm(Random& random, std::string& description) {
  const Norm norm{one_of<size_t>(random, {1, 32, 64, 256, 1024}), random.below(2) == 0,
                  random.below(2) == 0, random.between(-1, 1)};
  description = fmt::format("{} lanes, FMA {}, dividing {}, a root off by {}", norm.lanes,
                            norm.fused, norm.divides, norm.root_error);
  return norm;
}

Faults<RowKernel> norm_faults(const Case& contract) {
  using enum FaultKind;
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
    if (other == static_cast<float>(eps_of(contract))) continue;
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

  kind = weight_misplaced;
  add(kind, "ignored", "the weight is ignored",
      {.weight = [](const auto&, size_t) { return 1.0F; }});
  add(kind, "plus-one", "the weight is 1 + w, as in Gemma",
      {.weight = [](const auto& w, size_t k) { return 1 + static_cast<float>(w[k]); }});
  add(kind, "last", "the last element takes the weight before",
      {.weight = [](const auto& w, size_t k) {
        return static_cast<float>(w[k > 0 && k + 1 == w.size() ? k - 1 : k]);
      }});
  if (has_residual(contract)) {
    add(residual_ignored, "norm", "the norm is of x alone", {.adds_residual = false});
  }
  return faults;
}

}  // namespace fp8check
