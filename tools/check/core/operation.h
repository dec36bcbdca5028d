// What a kind of kernel gives to the commands, which are generic over it.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/signature.h"
#include "fp8check/case.h"
#include "fp8check/report.h"
#include "numerics/names.h"
#include "numerics/random.h"
#include "units/arch.h"

namespace fp8check {

struct FaultModel;
struct Plan;
struct ProbeTable;

struct Key {
  std::string name;
  Names choices;           // the default first
  std::string tensor{};    // for a dtype key: the tensor whose stored type overrides the default
  bool or_number = false;  // a positive number is valid too
  bool optional = false;   // unless it is set, contracts leave it out
  // The choices that change only how outputs are judged, the least harmful first. A kernel that
  // fails is tried with each.
  Names freedoms{};
  bool or_text = false;  // any other text is valid too, as far as signature_for() accepts it
};

struct CaseSize {
  Shape lengths;  // in the order of the dimensions; it may lack the batch
  int64_t multiply_adds;
  std::map<std::string, Shape> sequence_lengths{};  // by dimension, if each sequence has its own
};

// A range of one dimension.
struct Slice {
  std::string dimension;
  int64_t first, length;
};

// Every Case that an operation is handed has a complete contract and contiguous tensors.
class Operation {
 public:
  struct Description {
    std::string name, summary;
    Shape golden_shape;  // the small shape of its computed golden files
    const FaultModel& (*faults)();
  };

  explicit Operation(Description description) : description_(std::move(description)) {}
  virtual ~Operation() = default;

  // Every operation defines these six.

  [[nodiscard]] virtual std::vector<Key> keys(const Arch& arch) const = 0;

  // Throws Error for a contract that makes no sense. The case may lack any of its tensors.
  [[nodiscard]] virtual Signature signature_for(const Case& contract) const = 0;

  [[nodiscard]] virtual ProbeTable probes(const Plan& plan) const = 0;

  // Fills in the outputs, which exist and are zero, and says how they were computed.
  virtual std::string reference(Case& filled) const = 0;

  [[nodiscard]] virtual Verdict judge(const Case& judged) const = 0;

  // Whether exact arithmetic confirms a golden file that reference() computed.
  [[nodiscard]] virtual bool agrees_with_oracle(const Case& computed) const = 0;

  // These four are for what a signature cannot say.

  // Sets the defaults that depend on other keys or on tensors, before the plain ones are set.
  virtual void infer_keys(Case& /*partial*/) const {}

  // For inputs that fit the signature, and whose values have rules too, as indices do. Throws Error
  // if they break one. It may correct the size, which the lengths of sequences decide.
  virtual void check_values(const Case& /*inputs*/, CaseSize& /*size*/) const {}

  // The inputs with only a slice of one dimension, or none if they cannot be cut there. Override it
  // if values count along that dimension.
  [[nodiscard]] virtual std::optional<Case> crop(const Case& inputs, const Slice& slice) const;

  // The RMS distance of a case's outputs from what they stand for, as a fraction of its RMS. This
  // is what a freedom costs. By default it is measured from the most exact reference that keys
  // give.
  [[nodiscard]] virtual double relative_error(const Case& filled) const;

  // The rest follows from the above.

  [[nodiscard]] const std::string& name() const { return description_.name; }
  [[nodiscard]] const std::string& summary() const { return description_.summary; }
  [[nodiscard]] const Shape& golden_shape() const { return description_.golden_shape; }
  [[nodiscard]] const FaultModel& faults() const { return description_.faults(); }

  // Under the default contract. Every contract has the same names of dimensions and tensors.
  [[nodiscard]] const Signature& signature() const;
  [[nodiscard]] Names dimensions() const { return names_in(signature().dimensions); }
  [[nodiscard]] Names inputs() const;  // optional ones too
  [[nodiscard]] bool is_matrix_product() const { return signature().units == UnitUse::replayed; }

  // These throw Error if the inputs do not fit together.
  [[nodiscard]] CaseSize size_of_case(const Case& inputs) const;
  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const;
  [[nodiscard]] Shape lengths(const Case& inputs) const { return size_of_case(inputs).lengths; }
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const {
    return size_of_case(inputs).multiply_adds;
  }

  // The tensors whose rows may have gaps between them.
  [[nodiscard]] Names stridable(const Case& inputs) const;

  // What the indices of an output are called, such as "head". Empty for rows and columns.
  [[nodiscard]] Names axes(const Case& judged, const std::string& output) const;

  // Gives the padding in outputs, which a kernel need not write, the same bytes in every run.
  // Override it if the values of inputs free further elements.
  virtual void reset_padding(Case& judged) const;

  // As crop(), for the dimension of lengths()[axis].
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const;

  // Gives a case every input of its contract at this shape, filled with zeros.
  void add_inputs(Case& made, const Shape& shape) const;

 protected:
  // Keeps these indices of each dimension in every input, and drops the outputs.
  void keep_indices(Case& part, const std::map<std::string, std::vector<int64_t>>& kept) const;

 private:
  [[nodiscard]] CaseSize checked_size(const Case& inputs, const Signature& declared,
                                      const Binding& binding) const;

  Description description_;
  mutable std::once_flag declared_;
  mutable Signature signature_;
};

const std::vector<const Operation*>& all_operations();

// Throws Error.
const Operation& find_operation(std::string_view name);

}  // namespace fp8check
