// out = z / sqrt(mean(z^2) + eps) * weight, where z is x plus any residual.
#include <fmt/format.h>

#include "core/random_data.h"
#include "core/tensors.h"
#include "fast/parallel.h"
#include "judge/compare_rows.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/operation.h"
#include "oracle/layer.h"

namespace fp8check {
namespace {

// Gives a case random weights, and the sums z = 2^exponent(row) * integer(row, k).
template <class Exponent, class Integer>
void fill(Case& made, const Shape& shape, Random& random, Exponent exponent, Integer integer) {
  const RowCase contract(made);
  Tensor x(contract.dtype, shape);
  Tensor residual(contract.dtype, shape);
  for (int64_t row = 0, i = 0; row < shape[0]; ++row) {
    const double unit = pow2(exponent(row));
    for (int64_t k = 0; k < shape[1]; ++k, ++i) {
      const int magnitude = integer(row, k);
      const int part = contract.has_residual ? random.between(0, magnitude) : 0;
      const double sign = random.sign();
      x.set_value(i, sign * unit * (magnitude - part));
      residual.set_value(i, sign * unit * part);
    }
  }
  made.tensors["x"] = x;
  if (contract.has_residual) made.tensors["residual"] = residual;
  made.tensors["weight"] = random_factors(contract.weight_dtype, {shape[1]}, random);
}

// Integers as varied as they can be while their squares add up exactly in f32.
template <class Exponent>
void fill_with_integers(Case& made, const Shape& shape, Random& random, Exponent exponent) {
  const int most =
      std::clamp(static_cast<int>(std::sqrt(0x1p25 / static_cast<double>(shape[1]))), 1, 255);
  fill(
      made, shape, random, [&](int64_t row) { return exponent(row) - exponent_of(most); },
      [&](int64_t, int64_t) { return random.between(1, most); });
}

void integers(Case& made, const Shape& shape, Random& random) {
  fill_with_integers(made, shape, random, [&](int64_t) { return random.between(-2, 4); });
}

// One element, the last in the first row, holds much of the sum.
void spikes(Case& made, const Shape& shape, Random& random) {
  int64_t spike = 0;
  const auto next_row = [&](int64_t row) {
    spike = row % 3 == 2   ? random.below(shape[1])
            : row % 3 == 1 ? row / 3 % shape[1]
                           : shape[1] - 1 - row / 3 % shape[1];
    return 0;
  };
  fill(made, shape, random, next_row,
       [&](int64_t, int64_t k) { return k == spike ? 255 : random.between(1, 7); });
}

int exponent_of_root_eps(const Case& made) {
  return std::clamp(exponent_of(RowCase(made).eps) / 2, -50, 10);
}

// The mean square is about eps, or some way to either side.
void near_eps(Case& made, const Shape& shape, Random& random) {
  const int root = exponent_of_root_eps(made);
  fill_with_integers(made, shape, random,
                     [&](int64_t row) { return root + static_cast<int>((row + 2) % 5) - 2; });
}

// Squares that the input's own format could not hold, or not add to eps.
void far(Case& made, const Shape& shape, Random& random) {
  const int most = dtype_key(made, "x_dtype") == Dtype::f16 ? 14 : 45;
  fill_with_integers(made, shape, random, [&](int64_t row) { return row % 2 == 0 ? most : -most; });
}

// A row of zeros, a NaN and an Inf must each stay in their own row.
template <bool kNan>
void specials(Case& made, const Shape& shape, Random& random) {
  integers(made, shape, random);
  for (auto& [name, tensor] : made.tensors) {
    for (int64_t row = 0; row < shape[0] && name != "weight"; row += 2) {
      const int64_t first = row * shape[1];
      for (int64_t k = 0; k < shape[1] && !kNan; ++k) tensor.set_value(first + k, 0);
      if (kNan) tensor.set_value(first + random.below(shape[1]), row % 4 == 0 ? NAN : INFINITY);
    }
  }
}

// The norm of each row is +-1, and each weight is a tie of T but for one low bit. A kernel that
// drops the bit rounds to even.
void weight_bits(Case& made, const Shape& shape, Random& random) {
  const auto constant = [](auto...) { return 4; };
  fill(made, shape, random, constant, constant);
  const Dtype dtype = dtype_key(made, "x_dtype");
  const int low_bits = 22 - format_of(dtype).fraction_bits;
  Tensor& weight = made.tensors.at("weight");
  for (int64_t k = 0; k < weight.size(); ++k) {
    const double code = round_to(dtype, weight.value(k));
    weight.set_value(k, code + std::copysign(ulp_at(dtype, code) / 2, code));
    const int64_t bit = int64_t{1} << random.below(low_bits);
    weight.set_code(k, weight.code(k) + (random.below(2) == 0 ? bit : -bit));
  }
}

void realistic(Case& made, const Shape& shape, Random& random) {
  const Dtype dtype = dtype_key(made, "x_dtype");
  made.tensors["x"] = random_activations(dtype, shape[0], shape[1], random.fork(0));
  if (RowCase(made).has_residual) {
    made.tensors["residual"] = random_activations(dtype, shape[0], shape[1], random.fork(1));
  }
  made.tensors["weight"] = random_factors(RowCase(made).weight_dtype, {shape[1]}, random);
}

class Rmsnorm final : public RowOperation {
 public:
  Rmsnorm() : RowOperation("rmsnorm", "RMSNorm, with or without a residual and a quantizer") {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = RowOperation::keys(arch);
    all.push_back({"eps", {"1e-06"}, "", true});
    all.push_back({"residual", {"false", "true"}});
    all.push_back({.name = "residual_sum",
                   .choices = {"any", "f32", "rounded"},
                   .freedoms = {"f32", "rounded"}});
    all.push_back({"weight_dtype", {"bf16", "f16", "f32"}, "weight", false, true});
    return all;
  }

  void infer_keys(Case& partial) const override {
    RowOperation::infer_keys(partial);
    if (key_is(partial, "weight_dtype", partial.keys.at("x_dtype")))
      partial.keys.erase("weight_dtype");
    const auto recipe = declared_recipe(partial);
    if (recipe != "vllm-cuda" && recipe != "vllm-cuda-fused" && recipe != "aiter-triton-fused")
      return;
    const bool stored = key_is(partial, "quant", "none") || key_is(partial, "quant", "static");
    partial.keys.try_emplace("residual_sum", recipe == "vllm-cuda" && stored ? "rounded" : "f32");
  }

  [[nodiscard]] Signature signature_for(const Case& complete) const override {
    const RowCase contract(complete);
    if (!std::isnormal(static_cast<float>(contract.eps))) {
      throw Error(fmt::format("eps={} must be a normal f32", complete.keys.at("eps")));
    }
    const KeyValue added{"residual", "true"};
    return declare(contract, "K",
                   {{"x", {contract.dtype}, {"M", "K"}, kStrided},
                    {"weight", {contract.weight_dtype}, {"K"}},
                    {"residual", {contract.dtype}, {"M", "K"}, false, added},
                    {"out_residual", {contract.dtype}, {"M", "K"}, false, added}});
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    Verdict norm = RowOperation::judge(judged);
    const RowCase inputs(judged);
    if (!inputs.has_residual) return norm;
    const Tensor& stored = inputs.tensor("out_residual");
    Comparison sums("out_residual", stored);
    std::vector<Tensor> by_row = inputs.row_inputs();
    by_row.push_back(stored);
    const EqualRows rows(by_row);
    fast::parallel_for(std::ssize(rows.sets), [&](int64_t set) {
      std::vector<AllowedCodes> allowed;
      for (const double z : inputs.sums(rows.firsts[set], true)) {
        allowed.push_back(codes_of(inputs.dtype, Interval{z}.held()));
      }
      compare_equal_rows(sums, rows.sets[set], allowed);
    });
    return combine({norm, sums.verdict(Method::exact)});
  }

  [[nodiscard]] std::vector<Interval> row(const RowCase& inputs, const RowForm& form,
                                          int64_t index) const override {
    return rmsnorm(form, inputs.sums(index, form.rounds_residual),
                   values_in(inputs.tensor("weight"), 0), inputs.eps);
  }

 private:
  void fill_other_outputs(Case& filled) const override {
    const RowCase inputs(filled);
    if (!inputs.has_residual) return;
    filled.tensors.at("out_residual") = inputs.by_row(inputs.dtype, [&](int64_t row) {
      std::vector<double> sums = inputs.sums(row, true);
      for (double& z : sums) z = std::isnan(z) ? NAN : z;  // one NaN, on every CPU
      return sums;
    });
  }

  [[nodiscard]] std::vector<Kind> kinds(const RowCase& contract) const override {
    std::vector<Kind> all{{"integers", integers},
                          {"spikes", spikes},
                          {"eps", near_eps},
                          {"range", far},
                          {"zeros", specials<false>, false, 2},
                          {"specials", specials<true>, true},
                          {"realistic", realistic}};
    if (size_of(contract.weight_dtype) > size_of(contract.dtype))
      all.push_back({"weight-bits", weight_bits});
    return all;
  }

  // The weight sets the size of all rows, and a row that is far under the root of eps stays small.
  // Any two of z, the inverse root and the weight have a product that is a normal f32.
  void fill_at_size(Case& made, const Shape& shape, int of_all, const RowExponent& of_row,
                    Random& random) const override {
    const int root = exponent_of_root_eps(made);
    const int most =
        (122 - exponent_of(static_cast<double>(shape[1]))) / 2;  // for the squares' sum
    const auto exponent = [&](int64_t row) {
      return std::clamp(of_row(row) + (of_row(row) < 0 ? root : 0), -116, most);
    };
    if (of_all == 0) return fill_with_integers(made, shape, random, exponent);
    fill(
        made, shape, random, [&](int64_t row) { return exponent(row) - 1; },
        [&](int64_t, int64_t) { return random.between(1, 7); });
    Tensor& weight = made.tensors.at("weight");
    for (int64_t k = 0; k < weight.size(); ++k) weight.set_value(k, weight.value(k) * pow2(of_all));
  }

  // The norm of a row whose elements are all of one size is +-1.
  void carry(Case& made, const Shape& shape, const Tensor& values, Random& random) const override {
    const auto constant = [](auto...) { return 4; };
    fill(made, shape, random, constant, constant);
    Tensor& weight = made.tensors.at("weight");
    Tensor& x = made.tensors.at("x");
    if (values.shape()[0] == 1) {
      const std::vector<double> z = RowCase(made).sums(0, false);
      for (int64_t k = 0; k < weight.size(); ++k) {
        weight.set_value(k, z[k] < 0 ? -values.value(k) : values.value(k));
      }
      return;
    }
    for (int64_t k = 0; k < weight.size(); ++k) weight.set_value(k, random.sign());
    for (int64_t i = 0; i < x.size(); ++i) {
      x.set_value(i, values.value(i) * weight.value(i % shape[1]));
    }
    if (made.tensors.contains("residual")) made.tensors["residual"] = Tensor(values.dtype(), shape);
  }

  [[nodiscard]] ExactFactors exact_factors(const RowCase& inputs, const RowForm& form,
                                           int64_t index) const override {
    ExactFactors factors;
    for (const double f :
         oracle::normalised(inputs.sums(index, form.rounds_residual), inputs.eps)) {
      factors.emplace_back(f, inputs.tensor("weight").value(std::ssize(factors)));
    }
    return factors;
  }
};

}  // namespace

const Operation& rmsnorm_operation() {
  static const Rmsnorm operation;
  return operation;
}

}  // namespace fp8check
