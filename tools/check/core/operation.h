// What a kind of kernel gives to the commands, which are generic over it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "numerics/names.h"
#include "numerics/random.h"
#include "units/arch.h"

namespace fp8check {

class Checkpoint;
struct FaultModel;

struct Key {
  std::string name;
  Names choices;           // the default first
  std::string tensor{};    // for a dtype key: the tensor whose stored type overrides the default
  bool or_number = false;  // a positive number is valid too
  bool optional = false;   // unless it is set, contracts leave it out
};

struct TensorSpec {
  Dtype dtype;
  Shape shape;
};

// A request after validation.
struct Plan {
  Case blank;  // the kernel, the arch and the complete contract
  Level level;
  std::vector<Shape> shapes;  // the user's, in the order of Operation::dimensions(); or none
  Supports supports;
  std::shared_ptr<const Checkpoint> checkpoint;  // or null
};

// One case of a plan. `fill` adds the input tensors to a copy of Plan::blank.
struct Probe {
  std::string kind;
  Shape shape;
  std::function<void(Case&, Random)> fill;
};

// Every Case that an operation is handed has a complete contract and contiguous tensors.
class Operation {
 public:
  virtual ~Operation() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string summary() const = 0;
  [[nodiscard]] virtual Names dimensions() const = 0;
  // A shape may lack this many of the first dimensions, such as a batch.
  [[nodiscard]] virtual size_t optional_dimensions() const { return 0; }
  [[nodiscard]] virtual Names inputs() const = 0;  // optional ones too
  [[nodiscard]] virtual std::vector<Key> keys(const Arch& arch) const = 0;

  // Sets the lengths that a shape given by name left at zero. Any that stays so is an error.
  virtual void default_lengths(Shape& /*partial*/) const {}

  // Sets the defaults that depend on other keys or on tensors, before the plain ones are set.
  virtual void infer_keys(Case& /*partial*/) const {}

  // Chooses a value for each key that a complete contract leaves open, but that a kernel may read.
  virtual void settle_keys(Case& /*contract*/) const {}

  // Throws Error for a contract that makes no sense. The case may have no tensors.
  virtual void check_keys(const Case& /*contract*/) const {}

  // The outputs that go with these inputs. Throws Error if the inputs do not fit together.
  [[nodiscard]] virtual std::map<std::string, TensorSpec> outputs(const Case& inputs) const = 0;

  // Gives the padding in outputs, which a kernel need not write, the same bytes in every run.
  virtual void reset_padding(Case& /*judged*/) const {}

  // The tensors whose rows may have gaps between them.
  [[nodiscard]] virtual Names stridable(const Case& inputs) const = 0;

  [[nodiscard]] virtual int64_t multiply_adds(const Case& inputs) const = 0;

  // Whether its bound takes every unit for 16-bit operands to keep 24 bits, as all known ones do.
  [[nodiscard]] virtual bool needs_wide_halves() const { return false; }

  // At any one shape, one of them is of the kind "realistic".
  [[nodiscard]] virtual std::vector<Probe> probes(const Plan& plan) const = 0;

  // Fills in the outputs, which exist and are zero, and says how they were computed.
  virtual std::string reference(Case& filled) const = 0;

  [[nodiscard]] virtual Verdict judge(const Case& judged) const = 0;

  [[nodiscard]] virtual const FaultModel& faults() const = 0;

  // What the indices of an output are called, such as "head". Empty for rows and columns.
  [[nodiscard]] virtual Names axes(const Case& /*judged*/, const std::string& /*output*/) const {
    return {};
  }

  // A case's shape, as in Plan::shapes.
  [[nodiscard]] virtual Shape lengths(const Case& /*inputs*/) const { return {}; }

  // The inputs with only `length` indices, from `first` on, of the dimension lengths()[axis].
  // Empty if they cannot be cut there.
  [[nodiscard]] virtual std::optional<Case> cropped(const Case& /*inputs*/, size_t /*axis*/,
                                                    int64_t /*first*/, int64_t /*length*/) const {
    return {};
  }

  // The small shape of the computed golden files, and the check of one against the oracle.
  [[nodiscard]] virtual Shape golden_shape() const = 0;
  [[nodiscard]] virtual bool agrees_with_oracle(const Case& computed) const = 0;
};

const std::vector<const Operation*>& all_operations();

// Throws Error.
const Operation& find_operation(std::string_view name);

}  // namespace fp8check
