#include "core/shape_size.h"

#include <algorithm>

namespace fp8check {

ShapeSize::ShapeSize(const Plan& plan, const Covering& covering) {
  const Signature& signature = plan.signature;
  const auto product_of = [&](const std::vector<Axis>& axes) {
    Product product;
    for (const Axis& axis : axes) {
      const auto found = std::ranges::find(signature.dimensions, axis.dimension, &Dimension::name);
      if (found != signature.dimensions.end()) {
        product.from_end.push_back(signature.dimensions.end() - found);
      }
      product.factor *= static_cast<double>(axis.times) / static_cast<double>(axis.per);
    }
    return product;
  };
  for (const TensorDeclaration& tensor : signature.tensors) {
    if (tensor.is_in(plan.blank)) tensors_.push_back(product_of(tensor.axes));
  }
  for (const std::vector<Axis>& axes : covering.intermediates) {
    tensors_.push_back(product_of(axes));
  }
  std::vector<Axis> work{signature.work_dimensions.empty() ? 0 : signature.work_factor};
  for (const std::string& name : signature.work_dimensions) work.emplace_back(name);
  work_ = product_of(work);
}

double ShapeSize::Product::at(const Shape& shape) const {
  double product = factor;
  for (const size_t place : from_end) {
    if (place <= shape.size()) product *= static_cast<double>(shape[shape.size() - place]);
  }
  return product;
}

double ShapeSize::largest(const Shape& shape) const {
  double most = 0;
  for (const Product& tensor : tensors_) most = std::max(most, tensor.at(shape));
  return most;
}

double ShapeSize::cost(const Shape& shape, double of_a_product) const {
  constexpr double kOfAnyCase = 0x1p16;
  double cost = kOfAnyCase + work_.at(shape) * of_a_product;
  for (const Product& tensor : tensors_) cost += tensor.at(shape);
  return cost;
}

}  // namespace fp8check
