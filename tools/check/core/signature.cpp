#include "core/signature.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/tensors.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

constexpr const char* kSeemsTransposed = "; it seems to be transposed";

Shape transposed(Shape shape) {
  if (shape.size() > 1) std::swap(shape.back(), shape.end()[-2]);
  return shape;
}

}  // namespace

std::string spelled(const std::vector<Axis>& axes, const std::vector<Dimension>& dimensions) {
  Names names;
  for (const Axis& axis : axes) {
    std::string& name = names.emplace_back(axis.dimension);
    if (axis.times != 1 || name.empty()) name.insert(0, std::to_string(axis.times));
    if (axis.per != 1) name += fmt::format("/{}", axis.per);
    if (dimensions.front().is_batch && name == dimensions.front().name) name = "...";
  }
  return fmt::format("[{}]", fmt::join(names, ","));
}

Axis operator/(Axis axis, int64_t per) {
  axis.per *= per;
  return axis;
}

Axis operator*(int64_t times, Axis axis) {
  axis.times *= times;
  return axis;
}

bool TensorDeclaration::is_in(const Case& contract) const {
  return !only_if || key_is(contract, only_if->key, only_if->value);
}

Dimension& Signature::dimension(std::string_view name) {
  return dimensions[find_name("dimension", name, names_in(dimensions))];
}

TensorDeclaration& Signature::tensor(std::string_view name) {
  return tensors[find_name("tensor", name, names_in(tensors))];
}

std::span<const Dimension> Signature::dimensions_of(const Shape& shape) const {
  return std::span(dimensions).last(shape.size());
}

int64_t Signature::length_in(const Shape& shape, std::string_view name) const {
  const std::span<const Dimension> present = dimensions_of(shape);
  const auto found = std::ranges::find(present, name, &Dimension::name);
  return found == present.end() ? 1 : shape[found - present.begin()];
}

double Signature::work(const Shape& shape) const {
  auto product = static_cast<double>(work_dimensions.empty() ? 0 : work_factor);
  for (const std::string& name : work_dimensions) {
    product *= static_cast<double>(length_in(shape, name));
  }
  return product;
}

void Signature::check(const Shape& shape, const std::string& kernel, const Keys& origins) const {
  const auto refuse = [&](const std::string& rule, const Names& involved) {
    Names givers;
    for (const std::string& name : involved) {
      if (origins.contains(name)) givers.push_back(origins.at(name));
    }
    if (givers.empty()) return Error(rule);
    return Error(fmt::format("{}, by the shape of '{}'", rule, fmt::join(givers, "' and '")));
  };
  for (const Dimension& dimension : dimensions_of(shape)) {
    if (!dimension.may_be_empty && length_in(shape, dimension.name) == 0) {
      throw refuse(fmt::format("{} needs {} to be above 0", kernel, dimension.name),
                   {dimension.name});
    }
  }
  for (const Dimension& dimension : dimensions_of(shape)) {
    const int64_t length = length_in(shape, dimension.name);
    if (length % dimension.multiple != 0) {
      throw refuse(fmt::format("{0} needs {1} to be a multiple of {2}, but {1} = {3}",
                               dimension.multiple_for.empty() ? kernel : dimension.multiple_for,
                               dimension.name, dimension.multiple, length),
                   {dimension.name});
    }
    if (const int64_t divisor = length_in(shape, dimension.multiple_of); length % divisor != 0) {
      throw refuse(fmt::format("{}={} is not a multiple of {}={}", dimension.name, length,
                               dimension.multiple_of, divisor),
                   {dimension.name, dimension.multiple_of});
    }
  }
}

Binding::Binding(const Signature& signature, const Shape& shape)
    : dimensions_(signature.dimensions) {
  lengths_[dimensions_.front().name] = {};
  for (const Dimension& dimension : signature.dimensions_of(shape)) {
    lengths_[dimension.name] = {signature.length_in(shape, dimension.name)};
  }
}

Binding::Binding(const Signature& signature, const Case& inputs)
    : dimensions_(signature.dimensions) {
  const Keys origins = bind_inputs(signature, inputs);
  signature.check(lengths(), inputs.kernel, origins);
  for (const TensorDeclaration& tensor : signature.tensors) {
    if (is_output(tensor.name) || !tensor.is_in(inputs)) continue;
    const Tensor& given = inputs.tensors.at(tensor.name);
    const Shape shape = stored_shape_of(tensor);
    if (given.shape() == shape && std::ranges::count(tensor.dtypes, given.dtype()) > 0) continue;
    const std::string known = known_lengths(tensor);
    const std::string axes = " for " + spelled(tensor.axes, dimensions_) + known;
    expect_tensor(inputs, tensor.name, tensor.dtypes, shape,
                  (known.empty() ? "" : axes) + tensor.because +
                      (given.shape() == transposed(shape) ? kSeemsTransposed : ""));
  }
}

std::optional<Binding> Binding::of_lengths(const Signature& signature, const Case& inputs) {
  if (!inputs.tensors.contains(signature.tensors.front().name)) return std::nullopt;
  try {
    Binding binding(signature.dimensions);
    binding.bind_inputs(signature, inputs);
    return binding;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Keys Binding::bind_inputs(const Signature& signature, const Case& inputs) {
  Keys origins;
  for (const TensorDeclaration& tensor : signature.tensors) {
    if (is_output(tensor.name) || !tensor.is_in(inputs)) continue;
    bind(tensor, tensor_of(inputs, tensor.name).shape());
    for (const Axis& axis : tensor.axes) origins.try_emplace(axis.dimension, tensor.name);
  }
  return origins;
}

bool Binding::is_batch(const Axis& axis) const {
  return dimensions_.front().is_batch && axis.dimension == dimensions_.front().name;
}

std::string Binding::known_lengths(const TensorDeclaration& tensor) const {
  Names known;
  for (const Axis& axis : tensor.axes) {
    const auto found = lengths_.find(axis.dimension);
    if (found == lengths_.end() || found->second.empty()) continue;
    known.push_back(is_batch(axis) ? "the batch " + to_string(found->second)
                                   : fmt::format("{} = {}", axis.dimension, found->second.front()));
  }
  return known.empty() ? "" : fmt::format(" with {}", fmt::join(known, ", "));
}

void Binding::bind(const TensorDeclaration& tensor, const Shape& shape) {
  const std::vector<Axis>& axes = tensor.axes;
  const auto is_new = [&](const Axis& axis) {
    return !axis.dimension.empty() && !lengths_.contains(axis.dimension);
  };
  if (std::ranges::none_of(axes, is_new)) return;
  const std::string known = known_lengths(tensor);
  const auto refuse = [&](const char* hint = "") {
    return Error(fmt::format("tensor '{}' must be {}{}{}, but is {}{}", tensor.name,
                             spelled(axes, dimensions_), known, tensor.because, to_string(shape),
                             hint));
  };
  const int64_t more = std::ssize(shape) - std::ssize(axes);  // than one axis for the batch
  if (is_batch(axes.front()) ? more < -1 : more != 0) throw refuse();
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const Axis& axis = axes[i];
    if (!is_new(axis)) continue;
    if (is_batch(axis)) {
      lengths_[axis.dimension].assign(shape.begin(), shape.begin() + more + 1);
    } else {
      lengths_[axis.dimension] = {shape[i + more] / axis.times * axis.per};
    }
  }
  const Shape wanted = shape_of(tensor);
  if (wanted == shape) return;
  const bool is_swapped =
      wanted.back() != shape.back() && wanted.back() == transposed(shape).back();
  throw refuse(is_swapped ? kSeemsTransposed : "");
}

int64_t Binding::length(const std::string& dimension) const {
  const auto found = lengths_.find(dimension);
  return found == lengths_.end() ? 1 : elements_in(found->second);
}

Shape Binding::lengths() const {
  Shape shape;
  for (const Dimension& dimension : dimensions_) {
    const auto found = lengths_.find(dimension.name);
    const bool has_axes = found != lengths_.end() && !found->second.empty();
    if (has_axes || !dimension.is_batch) shape.push_back(length(dimension.name));
  }
  return shape;
}

Shape Binding::shape_of(const TensorDeclaration& tensor) const {
  Shape shape;
  for (const Axis& axis : tensor.axes) {
    if (is_batch(axis)) {
      shape = lengths_.at(axis.dimension);
    } else {
      shape.push_back(axis.times * ceil_div(length(axis.dimension), axis.per));
    }
  }
  return shape;
}

Shape Binding::stored_shape_of(const TensorDeclaration& tensor) const {
  Shape shape = shape_of(tensor);
  if (tensor.layout == Layout::row_major) return shape;
  const Shape matrix = stored_shape(tensor.layout, shape.end()[-2], shape.back());
  shape.resize(shape.size() - 2);
  shape.insert(shape.end(), matrix.begin(), matrix.end());
  return shape;
}

Tensor Binding::unpacked(const TensorDeclaration& tensor, const Case& from) const {
  const Tensor& stored = from.tensors.at(tensor.name);
  if (tensor.layout == Layout::row_major) return stored;
  const Shape shape = shape_of(tensor);
  return unpack(tensor.layout, stored, shape.end()[-2], shape.back());
}

std::optional<Shape> given_shape(const Case& contract, const std::string& name) {
  const auto found = contract.tensors.find(name);
  return found == contract.tensors.end() ? std::nullopt : std::optional(found->second.shape());
}

std::vector<Axis> axes_as_given(const Case& contract, const std::string& name) {
  const Shape shape = given_shape(contract, name).value_or(Shape{1});
  return {shape.begin(), shape.end()};
}

TensorDeclaration single_element(const Case& contract, const std::string& name,
                                 std::vector<Dtype> dtypes) {
  const bool fits = elements_in(given_shape(contract, name).value_or(Shape{})) == 1;
  return {.name = name,
          .dtypes = std::move(dtypes),
          .axes = fits ? axes_as_given(contract, name) : std::vector<Axis>{1},
          .because = " for one scale over the whole tensor"};
}

TensorDeclaration broadcast(const Case& contract, const std::string& name,
                            std::vector<Dtype> dtypes, std::vector<Axis> axes) {
  const std::optional<Shape> given = given_shape(contract, name);
  if (given && given->size() <= axes.size()) {
    axes.resize(given->size(), 1);
    for (size_t i = 0; i < axes.size(); ++i) {
      if ((*given)[i] == 1) axes[i] = 1;
    }
  }
  return {.name = name,
          .dtypes = std::move(dtypes),
          .axes = std::move(axes),
          .because = "; an axis may also be 1"};
}

}  // namespace fp8check
