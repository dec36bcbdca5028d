#include "core/tensor_forms.h"

#include <algorithm>

#include "core/contract.h"
#include "core/tensors.h"

namespace fp8check {
namespace {

bool has_dimensions(const TensorDeclaration& tensor) {
  return std::ranges::any_of(tensor.axes, [](const Axis& axis) { return !axis.dimension.empty(); });
}

bool has_row_for_each_token(const TensorDeclaration& tensor) {
  return std::ranges::any_of(
      tensor.axes, [](const Axis& axis) { return axis.dimension == "M" && axis.per == 1; });
}

bool has_blocks_of_tokens(const TensorDeclaration& tensor) {
  return std::ranges::any_of(
      tensor.axes, [](const Axis& axis) { return axis.dimension == "M" && axis.per > 1; });
}

// The leading axes of the activations, if there are several and they are no batch of products.
Shape token_axes(const Signature& usual, const Case& given) {
  Shape leading = given_shape(given, usual.tensors.front().name).value_or(Shape{});
  if (leading.size() < 3 || !has_row_for_each_token(usual.tensors.front())) return {};
  // Blocks of rows would run on from one matrix of a stack into the next.
  if (std::ranges::any_of(usual.tensors, has_blocks_of_tokens)) return {};
  if (usual.dimensions.front().is_batch) {
    const TensorDeclaration& weights = usual.tensors.at(1);
    const bool are_shared = given_shape(given, weights.name).value_or(Shape{}).size() == 2;
    if (!has_dimensions(weights) || !are_shared) return {};
  }
  leading.pop_back();
  return leading;
}

// From [..., rows, columns] to [..., columns, rows or more].
Tensor column_major(const Tensor& given, const Shape& stored) {
  Tensor whole(given.dtype(), stored);
  Shape strides = whole.strides();
  std::swap(strides.back(), strides.end()[-2]);
  Tensor as_given = whole.view(whole.dtype(), given.shape(), 0, strides);
  for (int64_t i = 0; i < given.size(); ++i) as_given.set_code(i, given.code(i));
  return whole;
}

bool is_column_major(Layout layout) {
  return layout == Layout::transposed || layout == Layout::tma_aligned ||
         layout == Layout::packed_ue8m0;
}

int64_t groups_in_each(Layout layout) { return layout == Layout::packed_ue8m0 ? 4 : 1; }

}  // namespace

Layout given_layout(const Case& partial, const std::string& name) {
  const auto named = partial.keys.find(name + "_layout");
  return named == partial.keys.end() ? Layout::row_major : parse_layout(named->second);
}

bool holds_scales(const Case& partial, const std::string& name, int64_t rows, int64_t groups) {
  const Layout layout = given_layout(partial, name);
  const std::optional<Shape> shape = given_shape(partial, name);
  return shape == stored_shape(layout, rows, groups) ||
         (is_column_major(layout) &&
          shape == Shape{rows, ceil_div(groups, groups_in_each(layout))});
}

void flatten_tokens(const Operation& operation, Case& partial) {
  if (partial.tensors.empty()) return;  // signature() is itself made from such a case
  const Signature& usual = operation.signature();
  const Shape leading = token_axes(usual, partial);
  if (leading.empty()) return;
  for (auto& [name, tensor] : partial.tensors) {
    const auto declared = std::ranges::find(usual.tensors, name, &TensorDeclaration::name);
    const bool is_weight = declared != usual.tensors.end() && has_dimensions(*declared) &&
                           !has_row_for_each_token(*declared);
    const auto [unmatched, rest] = std::ranges::mismatch(leading, tensor.shape());
    if (is_weight || unmatched != leading.end()) continue;
    Shape flat(rest, tensor.shape().end());
    flat.insert(flat.begin(), elements_in(leading));
    tensor = tensor.view(tensor.dtype(), flat);
    // Once they are flat, square scales could be taken for stored ones.
    const Layout layout = given_layout(partial, name);
    if (is_column_major(layout) && flat.size() == 2 && flat[0] == flat[1]) {
      tensor =
          column_major(tensor, stored_shape(layout, flat[0], flat[1] * groups_in_each(layout)));
    }
  }
}

void take_declared_shapes(const Signature& declared, Case& complete) {
  const std::optional<Binding> binding = Binding::of_lengths(declared, complete);
  if (!binding) return;
  for (const TensorDeclaration& declaration : declared.tensors) {
    const auto found = complete.tensors.find(declaration.name);
    if (found == complete.tensors.end() || !declaration.is_in(complete)) continue;
    Tensor& tensor = found->second;
    const Shape stored = binding->stored_shape_of(declaration);
    if (tensor.shape() == stored) continue;
    if (is_column_major(declaration.layout)) {
      Shape by_rows = binding->shape_of(declaration);
      by_rows.back() = stored.end()[-2];  // a packed word holds four groups
      if (tensor.shape() == by_rows) tensor = column_major(tensor, stored);
    }
    if (without_ones(tensor.shape()) == without_ones(stored)) {
      tensor = tensor.view(tensor.dtype(), stored);
    }
  }
}

void restore_given_shapes(const Case& given, Case& filled) {
  const Operation& operation = find_operation(filled.kernel);
  const Shape leading = token_axes(operation.signature(), given);
  Case inputs = filled;  // an output that is there may be declared as it is given, without M
  std::erase_if(inputs.tensors, [](const auto& entry) { return is_output(entry.first); });
  for (const TensorDeclaration& declaration : operation.signature_for(inputs).tensors) {
    const auto found = filled.tensors.find(declaration.name);
    if (found == filled.tensors.end()) continue;
    Tensor& tensor = found->second;
    if (!is_output(declaration.name)) {
      const Shape shape = given_shape(given, declaration.name).value_or(tensor.shape());
      if (shape == tensor.shape()) continue;
      tensor = given.tensors.at(declaration.name).contiguous().view(tensor.dtype(), shape);
    } else if (!leading.empty() && has_row_for_each_token(declaration) &&
               declaration.layout == Layout::row_major) {
      Shape shape = leading;
      shape.push_back(tensor.shape().back());
      tensor = tensor.view(tensor.dtype(), shape);
    }
  }
}

}  // namespace fp8check
