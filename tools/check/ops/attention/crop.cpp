#include "ops/attention/crop.h"

#include <algorithm>
#include <numeric>

#include "ops/attention/operation.h"

namespace fp8check {

Indices span_of(int64_t first, int64_t length) {
  Indices indices(length);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

void keep(Case& part, const std::string& name, size_t axis, const Indices& indices) {
  if (!part.tensors.contains(name)) return;
  const Tensor whole = part.tensors.at(name);
  Shape shape = whole.shape();
  shape[axis] = std::ssize(indices);
  Tensor& kept = part.tensors[name] = Tensor(whole.dtype(), shape);
  const int64_t step = whole.strides()[axis];
  const std::byte* from = whole.data();
  for (std::byte* to = kept.data(); to < kept.data() + kept.size() * size_of(kept.dtype());) {
    for (const int64_t index : indices) to = std::copy_n(from + index * step, step, to);
    from += whole.shape()[axis] * step;
  }
}

void keep_scales(Case& part, const std::string& name, size_t axis, const Indices& indices) {
  if (!part.tensors.contains(name)) return;
  const Shape& shape = part.tensors.at(name).shape();
  if (axis < shape.size() && shape[axis] > 1) keep(part, name, axis, indices);
}

void shift_lengths(Case& part, const std::string& name, int64_t first, int64_t length) {
  if (!part.tensors.contains(name)) return;
  const Tensor old = part.tensors.at(name);
  Tensor& lengths = part.tensors[name] = Tensor(old.dtype(), old.shape());
  for (int64_t i = 0; i < old.size(); ++i) {
    const int64_t left = std::clamp<int64_t>(static_cast<int64_t>(old.value(i)) - first, 0, length);
    lengths.set_value(i, static_cast<double>(left));
  }
}

std::optional<Case> AttentionOperation::cropped(const Case& inputs, size_t axis, int64_t first,
                                                int64_t length) const {
  const Attention whole = read(inputs);
  const Indices indices = span_of(first, length);
  Case part = inputs;
  const auto keep_query_heads = [&](const Indices& heads, const Indices& kv_heads) {
    const auto scales = part.tensors.find("q_scale");
    const bool own = scales != part.tensors.end() && scales->second.shape().size() == 2 &&
                     scales->second.shape()[1] == whole.heads();
    keep(part, "q", 2, heads);
    keep_scales(part, "q_scale", 1, own ? heads : kv_heads);
  };
  const std::string dimension = dimensions()[axis];
  if (dimension == "B") {
    for (const char* name : {"q", "q_lens", "k_lens"}) keep(part, name, 0, indices);
    for (const char* name : {"q_scale", "k_scale", "v_scale"}) keep_scales(part, name, 0, indices);
  } else if (dimension == "Sq") {
    keep(part, "q", 1, indices);
    shift_lengths(part, "q_lens", first, length);
  } else if (dimension == "Hq") {  // each KV head keeps the same part of its group
    if (first % whole.kv_heads() != 0 || length % whole.kv_heads() != 0) return {};
    Indices heads;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t group = length / whole.kv_heads();
      heads.push_back(i / group * whole.group() + first / whole.kv_heads() + i % group);
    }
    keep_query_heads(heads, span_of(0, whole.kv_heads()));
  } else if (dimension == "Hkv") {  // and their query heads go with them
    keep_query_heads(span_of(first * whole.group(), length * whole.group()), indices);
    for (const char* name : {"k_scale", "v_scale"}) keep_scales(part, name, 1, indices);
  } else if (dimension == "D") {
    keep(part, "q", 3, indices);
  }
  if (!crop_context(part, dimension, first, length)) return {};
  return part;
}

}  // namespace fp8check
