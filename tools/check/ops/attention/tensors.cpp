#include "ops/attention/tensors.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "core/tensors.h"

namespace fp8check {

std::vector<int64_t> read_lengths(const Case& from, const std::string& name, int64_t most,
                                  std::string_view limit) {
  std::vector<int64_t> lengths = integers_in(from.tensors.at(name));
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] >= 0 && lengths[i] <= most) continue;
    throw Error(fmt::format("{}[{}] is {}, but must be from 0 to {}, {}", name, i, lengths[i], most,
                            limit));
  }
  return lengths;
}

void shift_lengths(Case& part, const std::string& name, const Slice& kept) {
  if (!part.tensors.contains(name)) return;
  Tensor& tensor = part.tensors.at(name);
  std::vector<int64_t> lengths = integers_in(tensor);
  for (int64_t& length : lengths) length = std::clamp<int64_t>(length - kept.first, 0, kept.length);
  tensor = integer_tensor(tensor.dtype(), tensor.shape(), lengths);
}

std::vector<float> read_scales(const Case& from, const std::string& name, int64_t batch,
                               int64_t heads) {
  const Tensor& tensor = from.tensors.at(name);
  Shape shape = tensor.shape();
  shape.resize(2, 1);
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
