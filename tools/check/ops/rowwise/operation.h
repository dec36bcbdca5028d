// What rmsnorm and silu-mul share: each gives a row of values, which are stored or else quantized.
#pragma once

#include "core/operation.h"
#include "judge/comparison.h"
#include "layer/layer.h"
#include "ops/quant/contract.h"

namespace fp8check {

const FaultModel& row_fault_model();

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
  [[nodiscard]] const FaultModel& faults() const override { return row_fault_model(); }
  [[nodiscard]] Names axes(const Case& /*judged*/, const std::string& output) const override {
    return output == "out_scale" ? Names{"row", "group"} : Names{};
  }
  [[nodiscard]] Shape lengths(const Case& inputs) const override;
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override;
  [[nodiscard]] Shape golden_shape() const override { return {3, 160}; }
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

  // Of `out`. Throws Error if `x` cannot have one.
  [[nodiscard]] virtual Shape shape_of(const Shape& x) const = 0;

  // One row's two factors, by the oracle.
  [[nodiscard]] virtual std::vector<std::pair<double, double>> exact_factors(
      const Case& inputs, const RowForm& form, int64_t index) const = 0;

  // Those that no form or recipe changes.
  virtual void fill_other_outputs(Case& /*filled*/) const {}

 private:
  // Ties and positions of amax, in values of `dtype`: at most `most` cases for each sign.
  [[nodiscard]] std::vector<Probe> quantizer_probes(QuantContract setting, Dtype dtype,
                                                    const Shape& shape, int64_t most) const;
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
inline bool has_residual(const Case& contract) { return contract.keys.at("residual") == "true"; }

// One row of x plus any residual: in f32, or rounded to the type of x.
std::vector<double> sums_in(const Case& inputs, int64_t row, bool rounded);

}  // namespace fp8check
