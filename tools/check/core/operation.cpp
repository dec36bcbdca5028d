#include "core/operation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "core/tensors.h"

namespace fp8check {
namespace {

// The indices of an axis that hold these of its dimension, whose whole length is given.
std::vector<int64_t> indices_on(const Axis& axis, int64_t whole, const std::vector<int64_t>& kept) {
  std::vector<int64_t> indices;
  for (int64_t copy = 0; copy < axis.times; ++copy) {
    for (const int64_t index : kept) {
      const int64_t place = copy * (whole / axis.times) + index / axis.per;
      if (indices.empty() || indices.back() != place) indices.push_back(place);
    }
  }
  return indices;
}

// Cuts one of the declared axes. Several axes of a batch become one first.
Tensor cut_axis(const Tensor& plain, const std::vector<Axis>& axes, size_t axis,
                const std::vector<int64_t>& kept) {
  Shape shape = plain.shape();
  for (; shape.size() > axes.size(); shape.erase(shape.begin())) shape[1] *= shape[0];
  const size_t at = axis + shape.size() - axes.size();
  return gather(plain.view(plain.dtype(), shape), at, indices_on(axes[axis], shape[at], kept));
}

// For a word that is no kernel's name, such as "quant" or "gemm": those with it in their names, or
// else in their summaries.
Names kernels_about(std::string_view word) {
  constexpr size_t kShortestWord = 3;
  if (word.size() < kShortestWord) return {};
  Names named;
  Names described;
  for (const Operation* operation : all_operations()) {
    if (operation->name().find(lower_case(word)) != std::string::npos) {
      named.push_back(operation->name());
    } else if (lower_case(' ' + operation->summary()).find(' ' + lower_case(word)) !=
               std::string::npos) {
      described.push_back(operation->name());
    }
  }
  return named.empty() ? described : named;
}

}  // namespace

const Signature& Operation::signature() const {
  std::call_once(declared_, [&] {
    signature_ = signature_for(with_complete_contract({"", name(), "sm_90", {}, {}, {}}));
  });
  return signature_;
}

Names Operation::inputs() const {
  Names names = names_in(signature().tensors);
  std::erase_if(names, is_output);
  return names;
}

CaseSize Operation::checked_size(const Case& inputs, const Signature& declared,
                                 const Binding& binding) const {
  const Shape lengths = binding.lengths();
  CaseSize size{lengths, static_cast<int64_t>(declared.work(lengths))};
  check_values(inputs, size);
  return size;
}

CaseSize Operation::size_of_case(const Case& inputs) const {
  const Signature declared = signature_for(inputs);
  return checked_size(inputs, declared, Binding(declared, inputs));
}

std::map<std::string, TensorSpec> Operation::outputs(const Case& inputs) const {
  const Signature declared = signature_for(inputs);
  const Binding binding(declared, inputs);
  std::ignore = checked_size(inputs, declared, binding);
  std::map<std::string, TensorSpec> specs;
  for (const TensorDeclaration& tensor : declared.tensors) {
    if (!is_output(tensor.name) || !tensor.is_in(inputs)) continue;
    specs[tensor.name] = {tensor.dtypes.front(), binding.stored_shape_of(tensor)};
  }
  return specs;
}

Names Operation::stridable(const Case& inputs) const {
  Names names;
  for (const TensorDeclaration& tensor : signature_for(inputs).tensors) {
    if (tensor.strided && tensor.is_in(inputs)) names.push_back(tensor.name);
  }
  return names;
}

Names Operation::axes(const Case& judged, const std::string& output) const {
  Signature declared = signature_for(judged);
  const TensorDeclaration& tensor = declared.tensor(output);
  if (!tensor.labels.empty()) return tensor.labels;
  Names labels;
  for (const Axis& axis : tensor.axes) {
    if (axis.dimension.empty() || declared.dimension(axis.dimension).label.empty()) return {};
    labels.push_back(declared.dimension(axis.dimension).label);
  }
  return labels;
}

void Operation::reset_padding(Case& judged) const {
  const Signature declared = signature_for(judged);
  for (const TensorDeclaration& tensor : declared.tensors) {
    if (!is_output(tensor.name) || tensor.layout == Layout::row_major) continue;
    judged.tensors.at(tensor.name) =
        pack(tensor.layout, Binding(declared, judged).unpacked(tensor, judged));
  }
}

void Operation::add_inputs(Case& made, const Shape& shape) const {
  const Signature declared = signature_for(made);
  const Binding binding(declared, shape);
  for (const TensorDeclaration& tensor : declared.tensors) {
    if (is_output(tensor.name) || !tensor.is_in(made)) continue;
    made.tensors[tensor.name] = Tensor(tensor.dtypes.front(), binding.stored_shape_of(tensor));
  }
}

std::optional<Case> Operation::cropped(const Case& inputs, size_t axis, int64_t first,
                                       int64_t length) const {
  return crop(inputs, {signature().dimensions_of(lengths(inputs))[axis].name, first, length});
}

std::optional<Case> Operation::crop(const Case& inputs, const Slice& slice) const {
  Signature declared = signature_for(inputs);
  const Dimension& dimension = declared.dimension(slice.dimension);
  const int64_t whole = Binding(declared, inputs).length(dimension.name);
  const int64_t kept = whole % dimension.kept_multiple == 0 ? dimension.kept_multiple : 1;
  if (slice.length % dimension.multiple != 0 || slice.length % kept != 0) return std::nullopt;
  // A cut must start a block, since the elements of one share a scale.
  for (const TensorDeclaration& tensor : declared.tensors) {
    for (const Axis& axis : tensor.axes) {
      const bool is_cut = axis.dimension == dimension.name && tensor.is_in(inputs);
      if (is_cut && slice.first % axis.per != 0) return std::nullopt;
    }
  }
  Case part = inputs;
  keep_indices(part, {{dimension.name, consecutive(slice.first, slice.length)}});
  return part;
}

void Operation::keep_indices(Case& part,
                             const std::map<std::string, std::vector<int64_t>>& kept) const {
  std::erase_if(part.tensors, [](const auto& entry) { return is_output(entry.first); });
  const Signature declared = signature_for(part);
  const Binding binding(declared, part);
  for (const TensorDeclaration& tensor : declared.tensors) {
    if (!part.tensors.contains(tensor.name)) continue;
    std::optional<Tensor> plain;
    for (size_t axis = 0; axis < tensor.axes.size(); ++axis) {
      const auto indices = kept.find(tensor.axes[axis].dimension);
      if (indices == kept.end()) continue;
      plain = cut_axis(plain ? *plain : binding.unpacked(tensor, part), tensor.axes, axis,
                       indices->second);
    }
    if (plain) part.tensors[tensor.name] = pack(tensor.layout, *plain);
  }
}

const Operation& find_operation(std::string_view name) {
  Names names;
  for (const Operation* operation : all_operations()) {
    if (operation->name() == name) return *operation;
    names.push_back(operation->name());
  }
  if (const Names related = kernels_about(name); !related.empty()) {
    throw Error(fmt::format("unknown kernel '{}'; did you mean '{}'? (valid: {})", name,
                            fmt::join(related, "' or '"), fmt::join(names, ", ")));
  }
  return *all_operations()[find_name("kernel", name, names)];
}

double Operation::relative_error(const Case& filled) const {
  Case plain = filled;
  for (const Key& key : keys(arch_of(filled))) {
    const auto is_set = [&](const std::string& value) { return key_is(filled, key.name, value); };
    if (std::ranges::any_of(key.freedoms, is_set)) plain.keys.erase(key.name);
  }
  Case wide = contract_like(plain, plain.kernel, plain.keys);
  wide.arch = "cpu";
  wide.profile = nullptr;
  wide.keys.erase("unit");
  wide.keys["out_dtype"] = "f32";
  if (filled.keys.contains("p_dtype")) wide.keys["p_dtype"] = "f16";  // its default is its coarsest
  wide.tensors = plain.tensors;
  Case exact;
  try {
    exact = with_blank_outputs(wide);
  } catch (const Error&) {  // the operation has no f32 output
    exact = with_blank_outputs(plain);
  }
  reference(exact);
  const Tensor& got = filled.tensors.at("out");
  const Tensor& wanted = exact.tensors.at("out");
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    const double difference = got.value(i) - wanted.value(i);
    if (!std::isfinite(difference)) continue;
    error += difference * difference;
    size += wanted.value(i) * wanted.value(i);
  }
  return std::sqrt(error / size);
}

}  // namespace fp8check
