// An operation's dimensions and tensors under one contract. Validation, lengths, cost, cropping and
// the names of axes all follow from it.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "numerics/names.h"
#include "quant/layout.h"

namespace fp8check {

struct Dimension {
  std::string name;     // such as "M"
  int64_t small;        // the longest that the property tests draw
  int64_t production;   // the longest that models use
  std::string label{};  // what a report calls one of its indices, such as "head"
  // If a shape that is given by name leaves it out; 0 if it must not. With `multiple_of`, this
  // counts in that dimension's length.
  int64_t usual = 0;
  // A shape may lack it. In a tensor it stands for any number of leading axes, or none.
  bool is_batch = false;
  bool may_be_empty = true;
  int64_t multiple = 1;
  std::string multiple_for{};  // the key that demands `multiple`, as "name=value", if one does
  std::string multiple_of{};   // a dimension whose length must divide this one's
  std::string at_most{};       // a dimension that no planned length of this one exceeds
  int64_t kept_multiple = 1;   // a length that is a multiple of this stays one when it is cropped

  void demand_multiple(int64_t of, std::string key) {
    multiple = of;
    multiple_for = std::move(key);
  }
};

// The optional first dimension of a shape.
inline Dimension batch_dimension() {
  return {.name = "B", .small = 2, .production = 256, .is_batch = true};
}

// One axis of a tensor: "K", Axis("K") / 128 for its blocks, 2 * Axis("I") for two halves, or a
// fixed length. A name that is no Dimension, such as a cache's "blocks", may have any length.
struct Axis {
  Axis(const char* name) : dimension(name) {}
  explicit Axis(std::string name) : dimension(std::move(name)) {}
  Axis(int64_t length) : times(length) {}
  Axis(int length) : times(length) {}

  std::string dimension;
  int64_t per = 1;    // each index covers this many of the dimension's, and the last one the rest
  int64_t times = 1;  // the axis holds the dimension this many times, end to end
};

Axis operator/(Axis axis, int64_t per);
Axis operator*(int64_t times, Axis axis);

// Such as "[...,M,K/128]".
std::string spelled(const std::vector<Axis>& axes, const std::vector<Dimension>& dimensions);

// A key and its value.
struct KeyValue {
  std::string key, value;
};

// Its name says whether it is an output: see is_output().
struct TensorDeclaration {
  std::string name;
  std::vector<Dtype> dtypes;  // an output has the first
  std::vector<Axis> axes;
  bool strided = false;               // its rows may have gaps between them
  std::optional<KeyValue> only_if{};  // a file that holds such an input need not set the key
  Layout layout = Layout::row_major;  // of its last two axes
  std::string because{};              // ends the message for a wrong shape
  Names labels{};                     // of its axes, if they are not those of the dimensions

  [[nodiscard]] bool is_in(const Case& contract) const;
};

constexpr bool kStrided = true;

struct TensorSpec {
  Dtype dtype;
  Shape shape;
};

// How an operation uses the arch's matrix units, which decides what a profile means for it.
enum class UnitUse : uint8_t {
  none,
  replayed,    // its output is one product, which its reference replays on the unit
  bounded,     // its bound allows for any legal unit
  wide_halves  // its bound also takes every unit for 16-bit operands to keep 24 bits
};

// A paged cache: tensors whose first axis is a pool of blocks, and one whose values point into it.
struct PoolDeclaration {
  std::string axis, index;
  std::string per_block{};  // if a value counts slots and not blocks, the dimension of the slots
};

struct Signature {
  std::vector<Dimension> dimensions;       // in the order of a shape
  std::vector<TensorDeclaration> tensors;  // each input gives the lengths that no earlier one has
  // A case costs `work_factor` times the product of these lengths, in multiply-adds.
  Names work_dimensions{};
  int64_t work_factor = 1;
  UnitUse units = UnitUse::none;
  Keys settled_keys{};  // what a kernel is handed in place of values that leave a choice open
  std::optional<PoolDeclaration> pool{};

  // Both throw Error for an unknown name.
  Dimension& dimension(std::string_view name);
  TensorDeclaration& tensor(std::string_view name);

  // The dimensions of a shape, which may lack the batch.
  [[nodiscard]] std::span<const Dimension> dimensions_of(const Shape& shape) const;
  // A dimension's length in a shape; 1 for a batch that it lacks.
  [[nodiscard]] int64_t length_in(const Shape& shape, std::string_view name) const;
  [[nodiscard]] double work(const Shape& shape) const;

  // Throws an Error that names the first rule of the dimensions that the shape breaks. `origins`
  // has the tensor that gave each length, if one did.
  void check(const Shape& shape, const std::string& kernel, const Keys& origins = {}) const;
};

// A case's inputs, matched with its signature.
class Binding {
 public:
  // Throws an Error that names the tensor, unless the inputs fit together.
  Binding(const Signature& signature, const Case& inputs);
  // For a case that has no tensors yet.
  Binding(const Signature& signature, const Shape& shape);

  // From the inputs that give a length, whatever the shapes of the rest. None if those do not fit.
  static std::optional<Binding> of_lengths(const Signature& signature, const Case& inputs);

  // In the order of the dimensions. One that no tensor has is 1, and a batch of no axes is left
  // out.
  [[nodiscard]] Shape lengths() const;
  [[nodiscard]] int64_t length(const std::string& dimension) const;

  // With the padding of its layout, and without.
  [[nodiscard]] Shape stored_shape_of(const TensorDeclaration& tensor) const;
  [[nodiscard]] Shape shape_of(const TensorDeclaration& tensor) const;

  // A tensor's elements in row-major order, with no padding.
  [[nodiscard]] Tensor unpacked(const TensorDeclaration& tensor, const Case& from) const;

 private:
  explicit Binding(std::vector<Dimension> dimensions) : dimensions_(std::move(dimensions)) {}
  // Returns the tensor that gave each length.
  Keys bind_inputs(const Signature& signature, const Case& inputs);
  [[nodiscard]] bool is_batch(const Axis& axis) const;
  // Such as " with M = 4, K = 256", for a message.
  [[nodiscard]] std::string known_lengths(const TensorDeclaration& tensor) const;
  void bind(const TensorDeclaration& tensor, const Shape& shape);

  std::vector<Dimension> dimensions_;
  std::map<std::string, Shape> lengths_;  // only the batch has other than one
};

// Some tensors may be saved in several shapes. These give the axes of the form that a case has.

// One element, such as [], [1] or [1,1].
TensorDeclaration single_element(const Case& contract, const std::string& name,
                                 std::vector<Dtype> dtypes);

// `axes`, of which each may be 1, or be left out at the end, if one value serves all its indices.
TensorDeclaration broadcast(const Case& contract, const std::string& name,
                            std::vector<Dtype> dtypes, std::vector<Axis> axes);

// Whatever shape it has, or [1] if the case lacks it.
std::vector<Axis> axes_as_given(const Case& contract, const std::string& name);

// A tensor's shape, or none if the case lacks it.
std::optional<Shape> given_shape(const Case& contract, const std::string& name);

}  // namespace fp8check
