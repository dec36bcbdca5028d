// What rmsnorm and silu-mul share: each gives a row of values, which are stored or else quantized.
#pragma once

#include "core/contract.h"
#include "core/plan.h"
#include "core/repeated_rows.h"
#include "judge/comparison.h"
#include "layer/layer.h"
#include "ops/quant/contract.h"

namespace fp8check {

class RowOperation;

// A case of a row operation, with its contract parsed. It need have no tensors.
struct RowCase {
  // Throws Error for a quantizer that makes no sense.
  explicit RowCase(const Case& complete);

  const Case& whole;
  const RowOperation& operation;
  Dtype dtype;         // of `x`
  Dtype weight_dtype;  // of the second factor
  bool is_norm, has_residual, may_use_tanh;
  double eps;  // 0 unless it is a norm
  std::optional<QuantContract> quant;
  // The forms that the contract allows, the reference's first; and all the others.
  std::vector<RowForm> forms, forbidden_forms;

  // Throws Error if there is no quantizer.
  [[nodiscard]] const QuantContract& quant_contract() const {
    if (!quant) throw Error(whole.kernel + " has quant=none");
    return *quant;
  }
  [[nodiscard]] const Tensor& tensor(const char* name) const { return whole.tensors.at(name); }
  [[nodiscard]] std::string describe(const RowForm& form) const;

  // One row of x plus any residual: in f32, or rounded to the type of x.
  [[nodiscard]] std::vector<double> sums(int64_t row, bool rounded) const;

  // The inputs that have a row for each of the output's.
  [[nodiscard]] std::vector<Tensor> row_inputs() const;

  // A tensor with the shape of `out` and the rows values_of(row). Rows whose inputs are equal are
  // made once, and the others in parallel.
  using RowValues = std::function<std::vector<double>(int64_t row)>;
  [[nodiscard]] Tensor by_row(Dtype type, const RowValues& values_of) const;

  // Such a tensor, made from the values before any quantizer.
  using Convert = std::function<double(int64_t index, const Interval& value)>;
  [[nodiscard]] Tensor values(const RowForm& form, Dtype type, const Convert& convert) const;

  // The type in which a kernel stores those values, or hands them to its quantizer.
  [[nodiscard]] Dtype value_dtype() const { return quant ? Dtype::f32 : dtype; }
};

// In the order of Rounds.
const Names& rounds_names();

// The quantizer's part of a case, as one of its own whose `x` holds these values.
Case quantizer_case(const Case& whole, const Tensor& values = {});

const FaultModel& row_fault_model();

class RowOperation : public Operation {
 public:
  RowOperation(std::string name, std::string summary)
      : Operation({std::move(name), std::move(summary), {3, 160}, row_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  [[nodiscard]] ProbeTable probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;
  [[nodiscard]] double relative_error(const Case& filled) const override;

  // The values of one row, before any quantizer.
  [[nodiscard]] virtual std::vector<Interval> row(const RowCase& inputs, const RowForm& form,
                                                  int64_t index) const = 0;

  // Fills in the outputs. `quantize` fills in those of quantizer_case(), if there is a quantizer.
  void store(Case& filled, const Tensor& values, const std::function<void(Case&)>& quantize) const;

 protected:
  struct Kind {
    const char* name;
    void (*fill)(Case& made, const Shape& shape, Random& random);
    bool has_nan = false;
    int64_t least_rows = 1, least_columns = 1;  // under which all its values may be zero
  };
  [[nodiscard]] virtual std::vector<Kind> kinds(const RowCase& contract) const = 0;

  // Gives a case inputs whose values are about 2^(of_all + of_row(row)). A norm takes a
  // positive of_row to its input alone.
  using RowExponent = std::function<int(int64_t row)>;
  virtual void fill_at_size(Case& made, const Shape& shape, int of_all, const RowExponent& of_row,
                            Random& random) const = 0;

  // Gives a case inputs whose rows of values are positive multiples of those of `values`. If that
  // has one row, they all round to it, but for the signs of those after the first.
  virtual void carry(Case& made, const Shape& shape, const Tensor& values,
                     Random& random) const = 0;

  // The signature with these tensors, `x` first, and those of any quantizer. Throws Error.
  [[nodiscard]] static Signature declare(const RowCase& contract, const char* columns,
                                         std::vector<TensorDeclaration> tensors);

  // One row's two factors, by the oracle.
  using ExactFactors = std::vector<std::pair<double, double>>;
  [[nodiscard]] virtual ExactFactors exact_factors(const RowCase& inputs, const RowForm& form,
                                                   int64_t index) const = 0;

  // Those that no form or recipe changes.
  virtual void fill_other_outputs(Case& /*filled*/) const {}

 private:
  // Ties and positions of amax, in values of `dtype`: at most `most` cases for each sign.
  [[nodiscard]] Probes quantizer_probes(const RowCase& blank, const Shape& shape,
                                        int64_t most) const;
  // Values, and any static scale, at the ends of their range.
  [[nodiscard]] Probes range_probes(const RowCase& blank, const Shape& shape) const;
  [[nodiscard]] Probes probes_at(const Plan& plan, const Shape& whole, bool is_covering) const;
};

}  // namespace fp8check
