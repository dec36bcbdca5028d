#include "ops/attention/tensors.h"

#include <fmt/format.h>

#include "core/contract.h"

namespace fp8check {

const Tensor& tensor_of_rank(const Case& from, const std::string& name, size_t rank,
                             std::string_view axes) {
  const Tensor& tensor = tensor_of(from, name);
  if (tensor.shape().size() != rank) {
    throw Error(fmt::format("tensor '{}' has shape {}, but must be {}", name,
                            to_string(tensor.shape()), axes));
  }
  return tensor;
}

std::vector<int64_t> read_integers(const Case& from, const std::string& name, const Shape& shape,
                                   std::string_view because) {
  const Tensor& tensor = expect_tensor(from, name, {Dtype::int32, Dtype::int64}, shape, because);
  std::vector<int64_t> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const uint64_t code = tensor.code(i);
    values[i] =
        tensor.dtype() == Dtype::int32 ? static_cast<int32_t>(code) : static_cast<int64_t>(code);
  }
  return values;
}

std::vector<int64_t> read_lengths(const Case& from, const std::string& name, int64_t batch,
                                  int64_t most, std::string_view limit) {
  std::vector<int64_t> lengths = read_integers(from, name, {batch}, "for this 'q'");
  for (int64_t i = 0; i < batch; ++i) {
    if (lengths[i] >= 0 && lengths[i] <= most) continue;
    throw Error(fmt::format("{}[{}] is {}, but must be from 0 to {}, {}", name, i, lengths[i], most,
                            limit));
  }
  return lengths;
}

void infer_presence(Case& partial, const std::string& name) {
  if (!partial.tensors.contains(name)) return;
  if (partial.keys.try_emplace(name, "true").first->second != "true") {
    throw Error(fmt::format("tensor '{0}' is given, but {0}=false", name));
  }
}

std::vector<float> read_scales(const Case& from, const std::string& name, int64_t batch,
                               int64_t heads, int64_t kv_heads) {
  Shape shape = tensor_of(from, name).shape();
  const Tensor& tensor =
      expect_tensor(from, name, {Dtype::f32, Dtype::bf16, Dtype::f16}, shape, "");
  if (shape.size() < 2) shape.resize(2, 1);
  if (shape.size() > 2 || (shape[0] != 1 && shape[0] != batch) ||
      (shape[1] != 1 && shape[1] != heads && shape[1] != kv_heads)) {
    throw Error(
        fmt::format("tensor '{0}' has shape {1}, but must have [1], [{2}], [1,{3}] or [{2},{3}]",
                    name, to_string(tensor.shape()), batch, heads));
  }
  std::vector<float> scales(batch * heads);
  for (int64_t i = 0; i < batch * heads; ++i) {
    const int64_t index = i / heads % shape[0] * shape[1] + i % heads * shape[1] / heads;
    scales[i] = static_cast<float>(tensor.value(index));
  }
  return scales;
}

Key scales_key() { return {"scales", {"any", "tensor", "sequence", "kv-head", "head"}}; }

Granularity granularity_of(const Case& contract, int64_t turn) {
  const size_t choice = find_name("scales", contract.keys.at("scales"), scales_key().choices);
  if (choice > 0) return static_cast<Granularity>(choice - 1);
  return turn % 4 == 3 ? Granularity::tensor : Granularity::head;
}

Tensor scale_tensor(const std::vector<float>& scales, Granularity granularity, int64_t batch,
                    int64_t kv_heads) {
  const std::array<Shape, 4> shapes{
      {{1}, {batch}, {batch, kv_heads}, {batch, std::ssize(scales) / batch}}};
  Tensor tensor(Dtype::f32, shapes[static_cast<size_t>(granularity)]);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.set_value(i, scales[i * (std::ssize(scales) / tensor.size())]);
  }
  return tensor;
}

}  // namespace fp8check
