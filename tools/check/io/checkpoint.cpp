#include "io/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>

#include "fast/parallel.h"
#include "format_traits.h"
#include "gemm.h"
#include "io/file.h"
#include "io/safetensors.h"

namespace fp8check {
namespace {

using Tensors = std::map<std::string, Tensor>;

constexpr int64_t kMostHeaderBytes = 100'000'000;  // the format's own limit

// An FP8 weight's scales. Despite its name, weight_scale_inv multiplies too.
std::optional<Tensor> scales_of(const std::string& name, const Tensors& all) {
  const std::string layer = name.substr(0, name.rfind('.') + 1);
  for (const std::string& candidate : {name + "_scale_inv", name + "_scale", layer + "scale"}) {
    const auto found = all.find(candidate);
    if (found == all.end() || found->second.size() == 0) continue;
    const Tensor& stored = found->second;
    const Dtype dtype = stored.dtype() == Dtype::uint8 ? Dtype::e8m0 : stored.dtype();
    Tensor scales(Dtype::f32,
                  stored.shape().size() == 2 ? stored.shape() : Shape{stored.size(), 1});
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, decode(dtype, stored.code(i)));
    return scales;
  }
  return std::nullopt;
}

// Embeddings and output heads stay in 16 bits, and are too large to be worth the time.
bool is_linear_weight(const std::string& name, const Tensor& tensor) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  return tensor.shape().size() == 2 && tensor.size() > 0 && !is_integer(tensor.dtype()) &&
         !has("scale") && !has("embed") && !has("lm_head") && !has("wte.") && !has("wpe.");
}

}  // namespace

int64_t Weight::block(int axis) const {
  const int64_t length = values.shape()[axis];
  const int64_t count = scales ? scales->shape()[axis] : 1;
  if (count == 1) return length;
  const int64_t even = ceil_div(length, count);
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
  return ceil_div(length, power) == count ? power : even;
}

Tensor Weight::dequantized(int64_t rows, int64_t columns) const {
  Tensor real(Dtype::f32, {rows, columns});
  const int64_t tall = block(0);
  const int64_t wide = block(1);
  fast::parallel_for(rows, [&](int64_t i) {
    for (int64_t j = 0; j < columns; ++j) {
      const double scale = scales ? scales->value(i / tall * scales->shape()[1] + j / wide) : 1;
      real.set_value(i * columns + j, values.value(i * values.shape()[1] + j) * scale);
    }
  });
  return real;
}

Checkpoint::Checkpoint(const std::filesystem::path& path) {
  Tensors all;
  for (const auto& shard : safetensors_in(path)) {
    const Tensor file = map_file(shard);
    try {
      all.merge(parse_safetensors(file, kMostHeaderBytes).tensors);
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", shard.string(), error.what()));
    }
  }
  for (const auto& [name, tensor] : all) {
    if (!is_linear_weight(name, tensor)) continue;
    weights_.push_back(
        {name, tensor, is_fp8(tensor.dtype()) ? scales_of(name, all) : std::nullopt});
    if (is_fp8(tensor.dtype()) && !weights_.back().scales) {
      throw Error(fmt::format("{}: FP8 weight '{}' has no scales beside it; is a shard missing?",
                              path.string(), name));
    }
  }
  if (weights_.empty()) {
    throw Error(path.string() + " holds no 2-D floating-point weight in a safetensors file");
  }
}

std::vector<Weight> Checkpoint::varied(size_t count) const {
  std::map<Shape, int> seen;
  std::multimap<std::pair<bool, int>, const Weight*> ranked;  // FP8 weights first
  for (const Weight& weight : weights_) {
    ranked.emplace(std::pair(!weight.scales, seen[weight.values.shape()]++), &weight);
  }
  std::vector<Weight> chosen;
  for (const auto& entry : ranked) {
    if (chosen.size() < count) chosen.push_back(*entry.second);
  }
  return chosen;
}

}  // namespace fp8check
