// What rmsnorm and silu-mul share: each gives a row of values, which are stored or else quantized.
#pragma once

#include "core/contract.h"
#include "core/operation.h"
#include "core/plan.h"
#include "judge/comparison.h"
#include "layer/layer.h"
#include "ops/quant/contract.h"

namespace fp8check {

const FaultModel& row_fault_model();

class RowOperation : public Operation {
 public:
  // A row of `x` holds `vectors` of the length of a row of `out`.
  RowOperation(std::string name, std::string summary, int64_t vectors)
      : Operation({std::move(name), std::move(summary), {3, 160}, row_fault_model}),
        vectors_(vectors) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  [[nodiscard]] ProbeTable probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;

  // The values of one row, before any quantizer.
  [[nodiscard]] virtual std::vector<Interval> row(const Case& inputs, const RowForm& form,
                                                  int64_t index) const = 0;

  // Fills in the outputs. `quantize` fills in those of quantizer_case(), if there is a quantizer.
  void store(Case& filled, const Tensor& values, const std::function<void(Case&)>& quantize) const;

  [[nodiscard]] std::optional<QuantContract> setting_of(const Case& contract) const;

  // The quantizer's part of a case, as one of its own. Its `x` has only the right shape.
  [[nodiscard]] Case quantizer_case(const Case& whole) const;

 protected:
  struct Kind {
    const char* name;
    void (*fill)(Case& made, const Shape& shape, Random& random);
    bool has_nan = false;
  };
  [[nodiscard]] virtual std::vector<Kind> kinds() const = 0;

  // Gives a case inputs whose rows of values are positive multiples of those of `values`. If that
  // has one row, they all round to it, but for the signs of those after the first.
  virtual void carry(Case& made, const Shape& shape, const Tensor& values,
                     Random& random) const = 0;

  // The signature with `x`, then the other inputs, and those of the quantizer. Throws Error.
  [[nodiscard]] Signature declare(const Case& contract, const char* columns,
                                  const std::vector<TensorDeclaration>& others) const;

  // One row's two factors, by the oracle.
  [[nodiscard]] virtual std::vector<std::pair<double, double>> exact_factors(
      const Case& inputs, const RowForm& form, int64_t index) const = 0;

  // Those that no form or recipe changes.
  virtual void fill_other_outputs(Case& /*filled*/) const {}

 private:
  // Ties and positions of amax, in values of `dtype`: at most `most` cases for each sign.
  [[nodiscard]] Probes quantizer_probes(QuantContract setting, Dtype dtype, const Shape& shape,
                                        int64_t most) const;
  [[nodiscard]] Probes probes_at(const Plan& plan, const Shape& shape) const;

  int64_t vectors_;
};

const RowOperation& row_operation_of(const Case& contract);

inline bool is_quantized(const Case& contract) { return contract.keys.at("quant") != "none"; }

// The forms that the contract allows, the reference's first; and all the others.
std::vector<RowForm> forms_of(const Case& contract);
std::vector<RowForm> forbidden_forms(const Case& contract);
std::string describe(const Case& contract, const RowForm& form);

inline double eps_of(const Case& contract) {
  return std::strtod(contract.keys.at("eps").c_str(), nullptr);
}
inline bool has_residual(const Case& contract) { return flag_key(contract, "residual"); }

// One row of x plus any residual: in f32, or rounded to the type of x.
std::vector<double> sums_in(const Case& inputs, int64_t row, bool rounded);

}  // namespace fp8check
