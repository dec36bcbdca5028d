// The planner. An operation lists its probes and the shapes to run them at; the planner chooses by
// level, fits each shape to what the kernel takes, repeats, and names and seeds the cases.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "core/operation.h"

namespace fp8check {

class Checkpoint;
struct Weight;

// A request after validation.
struct Plan {
  Case blank;  // the kernel, the arch and the complete contract
  Signature signature;
  Level level;
  std::vector<Shape> shapes;  // the user's, or none
  Supports supports;          // the user's limits, within the multiples that the contract needs
  std::shared_ptr<const Checkpoint> checkpoint;  // or null

  // The nearest shape that the kernel and the contract take. A length of 0 is left for a probe to
  // choose.
  [[nodiscard]] Shape fit(Shape shape) const;

  // The most of a length that is a multiple of what its dimension needs.
  [[nodiscard]] int64_t round_down(const std::string& dimension, int64_t length) const;

  [[nodiscard]] bool takes_batches() const;
};

// Throws Error.
Plan validated(const Request& request);

// One case of a plan.
struct Probe {
  std::string kind;
  Shape shape;
  std::function<void(Case&, Random)> fill;  // adds the inputs to a copy of Plan::blank
  bool has_nan = false;                     // or Inf; a kernel may say that it takes neither
  std::string optional{};  // why a kernel may refuse it, if the contract allows that
  bool only_once = false;  // the planner sets this: see Effort
};
using Probes = std::vector<Probe>;

// Why a case with a batch is optional.
constexpr const char* kBatchIsOptional =
    "this case has a batch; if the kernel takes only matrices, say "
    "supports={\"B\": range(1, 2)} or --supports B=1..1";

// Shapes that get the same kinds of probe.
struct ShapeList {
  std::vector<Shape> shapes;
  Level from = Level::quick;      // the first level that has them
  std::set<std::string> kinds{};  // if not all
};

// `thorough` runs the shapes of `standard` this many times, on new data, and its own shapes once.
constexpr int kThoroughRounds = 10;

struct ProbeGroup {
  // The probes at any shape that the kernel takes, and so also at the user's.
  std::function<Probes(const Shape&)> at;
  std::vector<ShapeList> lists;  // unless the user gives shapes
  bool at_user_shapes = true;
  int rounds = kThoroughRounds;
};

// What the covering design (core/covering.h) needs to know beyond the signature, whose dimensions
// give the production lengths. The defaults suit an operation whose work follows its tensors.
struct Covering {
  // The probes at any shape. If it is not set, they are those that the user's shapes get.
  std::function<Probes(const Shape&)> at{};
  // The kinds that every shape gets, so they must find most faults, and be cheap at any size. If
  // there are none, it is the first kind at each shape.
  Names lead{};
  // By dimension: the lengths at which kernels take their usual path and have all their structure,
  // such as three whole blocks of K. While two dimensions vary, the others keep to these as far as
  // the cap allows.
  std::map<std::string, Range> ordinary{};
  // What counts towards the cap beside the signature's tensors, such as attention's logits.
  std::vector<std::vector<Axis>> intermediates{};
  // Shapes that kernels switch on and no class stands for, such as those of models' layers. They
  // are exempt from the cap, and get one probe of each kind that they name, or else of the lead.
  std::vector<ShapeList> exempt{};
  bool batched = false;          // its shapes have the optional batch
  double thorough_cap = 0x1p30;  // pairs past this many elements run at no level

  // Those that its shapes have.
  [[nodiscard]] std::span<const Dimension> dimensions_in(const Signature& signature) const {
    const bool lacks_batch = signature.dimensions.front().is_batch && !batched;
    return std::span(signature.dimensions).subspan(lacks_batch ? 1 : 0);
  }
};

// At any one shape, one of an operation's probes is of the kind "realistic".
struct ProbeTable {
  std::vector<ProbeGroup> groups;
  // The probes for one of a checkpoint's weights, or none if it is too small. `index` counts the
  // weights that had some. Not set if the operation takes no weights.
  std::function<Probes(const Weight&, size_t index)> for_weight{};
  Covering covering{};

  // The probes at a shape that is on no list, and that the user did not give.
  [[nodiscard]] Probes unlisted_at(const Shape& shape) const;
};

// A kind of probe with one case at each shape. `fill` gets every input, filled with zeros.
struct ProbeKind {
  std::string name;
  void (*fill)(const Case& made, Random random);  // copies of a Tensor share its elements
  bool has_nan = false;
};

// The table of an operation that needs no more than such kinds.
ProbeTable each_kind_at(const std::vector<ProbeKind>& kinds, const std::vector<ShapeList>& lists);

// The cases of plan() that are not from the covering design. They come first in it.
std::vector<PlannedCase> listed_cases(const Request& request);

// The kinds of probe that `supports` can waive for this kernel, arch and contract.
Names probe_kinds(const Request& request);

Level parse_level(const std::string& name);  // throws Error
std::string name_of(Level level);

// The range's lengths that are also multiples of `multiple`. Throws Error if there are none.
Range narrowed(Range range, int64_t multiple);

// The least length in `range` that is at least `length`, or else the greatest.
int64_t fit_length(int64_t length, const Range& range);

// The shape with each length fitted to its dimension's range, and cut to that of a dimension which
// limits it. It may lack the first dimensions.
Shape fit_shape(Shape shape, const Names& dimensions, const Supports& supports);

}  // namespace fp8check
