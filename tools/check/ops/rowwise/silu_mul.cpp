// out = gate / (1 + exp(-gate)) * up, where a row of x is [gate | up].
#include "core/random_data.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/operation.h"
#include "oracle/layer.h"

namespace fp8check {
namespace {

// Random factors for `up`, under gate(row, column).
template <class Gate>
void fill_gates(Case& made, const Shape& shape, Random& random, Gate gate) {
  Tensor x = random_factors(dtype_key(made, "x_dtype"), {shape[0], 2 * shape[1]}, random);
  for (int64_t row = 0; row < shape[0]; ++row) {
    for (int64_t j = 0; j < shape[1]; ++j) x.set_value(2 * row * shape[1] + j, gate(row, j));
  }
  made.tensors["x"] = x;
}

// The finite 16-bit codes in order, so that a group's are alike; all of them if there is room.
void gates(Case& made, const Shape& shape, Random& random) {
  const Dtype dtype = dtype_key(made, "x_dtype") == Dtype::f16 ? Dtype::f16 : Dtype::bf16;
  const int64_t step = ceil_div(1 << 16, shape[0] * shape[1]);
  const int64_t start = random.below(1 << 16);
  fill_gates(made, shape, random, [&](int64_t row, int64_t j) {
    const double gate = decode(dtype, (start + (row * shape[1] + j) * step) % (1 << 16));
    return std::isfinite(gate) ? gate : 1;
  });
}

// Where the curve bends. Each 128 gates lie close together, so small results keep their bits.
void curve(Case& made, const Shape& shape, Random& random) {
  double centre = 0;
  fill_gates(made, shape, random, [&](int64_t /*row*/, int64_t j) {
    if (j % 128 == 0) centre = random.between(-10, 4);
    return centre + 2 * random.uniform();
  });
}

// A row's amax is in one element: in turn the last, the first, and two others.
void spiked_gates(Case& made, const Shape& shape, Random& random) {
  fill_gates(made, shape, random, [&](int64_t row, int64_t j) {
    const int64_t spike = row % 4 == 0 ? shape[1] - 1 : row % 4 == 1 ? 0 : row * 37 % shape[1];
    return j == spike ? 20 : random.normal();
  });
}

// Zero rows, and gates whose exponential overflows. NaN and Inf must stay in their own places.
template <bool kNan>
void special_gates(Case& made, const Shape& shape, Random& random) {
  constexpr std::array kOdd{-100.0, 100.0, -20000.0, 20000.0, -0.0, -88.5};
  fill_gates(made, shape, random, [&](int64_t row, int64_t j) -> double {
    if (row % 4 == 1) return 0;
    if (kNan && row % 2 == 0 && j == row * 37 % shape[1]) return row % 4 == 0 ? NAN : INFINITY;
    return !kNan && j % 5 == 0 ? kOdd[(row + j / 5) % kOdd.size()] : random.normal();
  });
}

void realistic_gates(Case& made, const Shape& shape, Random& random) {
  made.tensors["x"] =
      random_activations(dtype_key(made, "x_dtype"), shape[0], 2 * shape[1], random);
}

class SiluMul final : public RowOperation {
 public:
  SiluMul()
      : RowOperation("silu-mul",
                     "SiLU of one half of a row times the other, with or without a quantizer") {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = RowOperation::keys(arch);
    all.push_back({.name = "sigmoid", .choices = {"exp", "tanh"}, .freedoms = {"tanh"}});
    return all;
  }

  [[nodiscard]] Signature signature_for(const Case& complete) const override {
    const RowCase contract(complete);
    return declare(contract, "N", {{"x", {contract.dtype}, {"M", 2 * Axis("N")}, kStrided}});
  }

  [[nodiscard]] std::vector<Interval> row(const RowCase& inputs, const RowForm& form,
                                          int64_t index) const override {
    const std::vector<double> x = values_in(inputs.tensor("x"), index);
    std::vector<Interval> values(x.size() / 2);
    for (size_t j = 0; j < values.size(); ++j) {
      values[j] = silu_mul(form, {x[j]}, {x[values.size() + j]});
    }
    return values;
  }

 private:
  [[nodiscard]] std::vector<Kind> kinds(const RowCase& /*contract*/) const override {
    return {{"gates", gates},
            {"curve", curve},
            {"spikes", spiked_gates},
            {"range", special_gates<false>, false, 1, 2},
            {"specials", special_gates<true>, true},
            {"realistic", realistic_gates}};
  }

  void fill_at_size(Case& made, const Shape& shape, int of_all, const RowExponent& of_row,
                    Random& random) const override {
    fill_gates(made, shape, random, [&](int64_t, int64_t) { return 1 + random.uniform(); });
    Tensor& x = made.tensors.at("x");
    for (int64_t row = 0; row < shape[0]; ++row) {
      const double factor = pow2(of_all + of_row(row));
      for (int64_t i = (2 * row + 1) * shape[1]; i < (2 * row + 2) * shape[1]; ++i) {
        x.set_value(i, x.value(i) * factor);
      }
    }
  }

  // In f32, the SiLU of 32 is 32.
  void carry(Case& made, const Shape& shape, const Tensor& values, Random& random) const override {
    constexpr double kGate = 32;
    fill_gates(made, shape, random, [](int64_t, int64_t) { return kGate; });
    Tensor& x = made.tensors.at("x");
    for (int64_t i = 0; i < shape[0] * shape[1]; ++i) {
      x.set_value(i + (i / shape[1] + 1) * shape[1], values.value(i % values.size()) / kGate);
    }
  }

  [[nodiscard]] ExactFactors exact_factors(const RowCase& inputs, const RowForm& /*form*/,
                                           int64_t index) const override {
    const std::vector<double> x = values_in(inputs.tensor("x"), index);
    ExactFactors factors(x.size() / 2);
    for (size_t j = 0; j < factors.size(); ++j) {
      factors[j] = {oracle::silu(x[j]), x[factors.size() + j]};
    }
    return factors;
  }
};

}  // namespace

const Operation& silu_mul_operation() {
  static const SiluMul operation;
  return operation;
}

}  // namespace fp8check
