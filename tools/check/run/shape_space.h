// The shapes that a request's kernel takes: how good each is to test at, and what lies between two.
#pragma once

#include <optional>

#include "core/shape_size.h"

namespace fp8check {

class ShapeSpace {
 public:
  explicit ShapeSpace(const Request& request);  // throws Error

  [[nodiscard]] const Signature& signature() const { return plan_.signature; }
  [[nodiscard]] const ShapeSize& size() const { return size_; }

  // Whether it is a kind of probe that most faults show in, at any shape.
  [[nodiscard]] bool is_lead(const std::string& kind) const;

  // Why a kernel may refuse this shape, which nobody asked for; mostly empty.
  [[nodiscard]] std::string why_optional(const Shape& shape) const;

  // How many octaves a shape lacks, over all its dimensions, of having all the structure that
  // probes need, such as several rows and several blocks of K.
  [[nodiscard]] double shortfall(const Shape& shape) const;

  // Lower for a shape that is better to test at: a cheap one, with no shortfall.
  [[nodiscard]] double penalty(const Shape& shape) const;

  // The shape with one length changed, if the kernel takes that.
  [[nodiscard]] std::optional<Shape> with(Shape shape, size_t axis, int64_t length) const;
  [[nodiscard]] std::optional<Shape> with_ordinary(const Shape& shape, size_t axis) const;

  // A shape that lies between two, and differs from `from` in one dimension. If they differ in
  // several, it is no larger than one of them. Empty if there is none.
  [[nodiscard]] std::optional<Shape> between(const Shape& from, const Shape& to) const;

  // For shapes that differ in one dimension: the one in the very middle, if the kernel takes it.
  [[nodiscard]] std::optional<Shape> halfway(const Shape& from, const Shape& to) const;

 private:
  Plan plan_;
  ProbeTable table_ = find_operation(plan_.blank.kernel).probes(plan_);
  ShapeSize size_{plan_, table_.covering};
  Shape ordinary_;  // the least length of each dimension that has no shortfall
};

// The greatest power of two, up to 128, that divides a length.
int64_t alignment_of(int64_t length);

}  // namespace fp8check
