// What rmsnorm and silu-mul share: each gives a row of values, which are stored or else quantized.
#pragma once

#include "judge/tally.h"
#include "layer.h"
#include "operation.h"
#include "ops/quant/setting.h"

namespace fp8check {

class RowOperation : public Operation {
 public:
  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  void check_keys(const Case& contract) const override;
  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override;
  void reset_padding(Case& judged) const override;
  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override { return {"x"}; }
  [[nodiscard]] int64_t multiply_adds(const Case& /*inputs*/) const override { return 0; }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] Shape golden_shape() const override { return {3, 160}; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  // The values of one row, before any quantizer.
  [[nodiscard]] virtual std::vector<Span> row(const Case& inputs, const RowForm& form,
                                              int64_t index) const = 0;

 protected:
  struct Kind {
    const char* name;
    void (*fill)(Case& made, const Shape& shape, Random& random);
    bool has_nan = false;
  };
  [[nodiscard]] virtual std::vector<Kind> kinds() const = 0;

  // Of `out`. Throws Error if `x` cannot have one.
  [[nodiscard]] virtual Shape shape_of(const Shape& x) const = 0;

  // One row's two factors, by the oracle.
  [[nodiscard]] virtual std::vector<std::pair<double, double>> exact_factors(
      const Case& inputs, const RowForm& form, int64_t index) const = 0;

  // The quantizer's part of a case, as one of its own. Its `x` has only the right shape.
  [[nodiscard]] Case quantizer_case(const Case& whole) const;
};

inline bool is_quantized(const Case& contract) { return contract.keys.at("quant") != "none"; }

// The forms that the contract allows, the reference's first; or with `every`, all that there are.
std::vector<RowForm> forms_of(const Case& contract, bool every = false);
std::string describe(const Case& contract, const RowForm& form);

// The values of one row of a matrix.
std::vector<double> values_in(const Tensor& matrix, int64_t row);

// The codes that hold a span.
Allowed codes_of(Dtype dtype, const Span& span);

// Bell-shaped values with outlier channels.
Tensor random_activations(Dtype dtype, int64_t rows, int64_t columns, Random random);

// Random values with every bit of the format in use, of either sign and from 1/2 to 2.
Tensor random_factors(Dtype dtype, const Shape& shape, Random& random);

}  // namespace fp8check
