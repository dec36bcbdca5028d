#include "core/checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "core/contract.h"
#include "fast/parallel.h"
#include "gemm/gemm.h"
#include "io/model_files.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Tensors = std::map<std::string, Tensor>;

constexpr int64_t kMostCheckpointHeaderBytes = 100'000'000;  // the format's own limit

bool has_any(const std::string& text, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](const char* part) { return text.find(part) != text.npos; });
}

// Embeddings and output heads stay in 16 bits, and are too large to be worth the time.
bool names_a_weight(const std::string& name) {
  return !has_any(name.substr(name.rfind('.') + 1), {"scale", "zero", "offset", "bias"}) &&
         !has_any(name, {"embed", "head.weight", "lm_head", "wte.", "wpe."});
}

bool is_router(const Weight& weight) {
  return !weight.scales &&
         (has_any(weight.name, {"router"}) || weight.name.ends_with("gate.weight"));
}

bool is_quantized(Dtype dtype) { return is_fp8(dtype) || dtype == Dtype::int8; }

std::optional<Tensor> first_of(const Tensors& all, const Names& names) {
  for (const std::string& name : names) {
    const auto found = all.find(name);
    if (found == all.end() || found->second.size() == 0) continue;
    const Tensor& stored = found->second;
    return stored.dtype() == Dtype::uint8 ? stored.view(Dtype::e8m0, stored.shape()) : stored;
  }
  return std::nullopt;
}

// The scales of one matrix, as a grid; empty if their shape is none that we know.
std::optional<Tensor> as_grid(const Tensor& scales, const Shape& weight) {
  Shape shape = scales.shape();
  if (scales.size() == 1) return scales.view(scales.dtype(), {1, 1});
  if (weight.size() == 3) {
    if (shape[0] != weight[0]) return std::nullopt;
    shape.erase(shape.begin());
  }
  if (shape.empty() || shape == Shape{1}) shape = {1, 1};
  if (shape == Shape{weight.end()[-2]}) shape.push_back(1);
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1)
    shape = {shape[0], shape[2]};  // ModelOpt
  if (shape.size() != 2) return std::nullopt;
  return scales.view(scales.dtype(), shape);
}

// A block that gives this grid; empty if none does. Unless one is stated, a partial last block is
// taken to be part of a power of two.
Shape block_of(const Shape& matrix, const Shape& grid, std::vector<Shape> stated) {
  Shape guess;
  for (const int axis : {0, 1}) {
    const int64_t even = ceil_div(matrix[axis], grid[axis]);
    const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
    guess.push_back(ceil_div(matrix[axis], power) == grid[axis] ? power : even);
  }
  stated.push_back(guess);
  for (const Shape& block : stated) {
    if (Shape{ceil_div(matrix[0], block[0]), ceil_div(matrix[1], block[1])} == grid) return block;
  }
  return {};
}

// Whether other blocks would give the same grid, and config.json does not tell them apart.
bool block_is_guessed(const Weight& weight, const std::vector<Shape>& stated) {
  const auto partial = [&](int axis) {
    const int64_t length = weight.values.shape()[axis];
    return length > weight.block[axis] && length % weight.block[axis] != 0;
  };
  return (partial(0) || partial(1)) && std::ranges::count(stated, weight.block) == 0;
}

// Despite its name, weight_scale_inv multiplies too.
std::optional<Tensor> scales_of(const std::string& name, const Tensors& all) {
  const std::string layer = name.substr(0, name.rfind('.') + 1);
  return first_of(all, {name + "_scale_inv", name + "_scale", name + "_weight_scale",
                        layer + "scale", layer + "qscale_weight"});
}

// Why a weight cannot be used, as the end of a sentence about several. Empty if it can be.
std::string obstacle(const std::string& name, const Tensors& all) {
  const Tensor& stored = all.at(name);
  const Dtype dtype = stored.dtype();
  if (is_integer(dtype) && (dtype != Dtype::int8 || has_any(name, {"qweight", "packed"}))) {
    return fmt::format("packed into {}, as FP4, AWQ and GPTQ weights are", name_of(dtype));
  }
  if (stored.shape().size() > (is_quantized(dtype) ? 3 : 2)) {
    return "not matrices, such as convolutions and stacked 16-bit experts";
  }
  for (const char* suffix : {"_zero_point", "_offset"}) {
    const auto zeros = all.find(name + suffix);
    if (zeros != all.end() && bytes_of(zeros->second).find_first_not_of('\0') != name.npos) {
      return "asymmetric, with a zero point";
    }
  }
  if (dtype != Dtype::int8) return "";
  const std::optional<Tensor> scales = scales_of(name, all);
  if (!scales) return "int8 with no weight_scale beside them";
  // Two 4-bit values in each byte look just like int8 with a scale for each group.
  const std::optional<Tensor> grid = as_grid(*scales, stored.shape());
  if (grid && grid->shape()[0] == stored.shape().end()[-2] && grid->shape()[1] > 1) {
    return "int8 with several scales in a row, which is how FP4 and int4 are packed";
  }
  return "";
}

// Of stacked experts, it takes the first. Throws Error if an 8-bit weight's scales are unusable.
Weight weight_of(const std::string& name, const Tensors& all, const std::vector<Shape>& blocks) {
  const Tensor& stored = all.at(name);
  const Shape shape(stored.shape().end() - 2, stored.shape().end());
  Weight weight{stored.shape().size() == 3 ? name + "[0]" : name,
                stored.view(stored.dtype(), shape), std::nullopt, shape};
  if (!is_quantized(stored.dtype())) return weight;
  const std::optional<Tensor> scales = scales_of(name, all);
  if (!scales) {
    throw Error(fmt::format("FP8 weight '{}' has no scales beside it; is a shard missing?",
                            shortened(name, 200)));
  }
  weight.scales = as_grid(*scales, stored.shape());
  weight.block = weight.scales ? block_of(shape, weight.scales->shape(), blocks) : Shape{};
  if (weight.block.empty() || is_integer(scales->dtype())) {
    throw Error(fmt::format("weight '{}' has shape {}, which {} scales of shape {} cannot cover",
                            shortened(name, 200), to_string(stored.shape()),
                            name_of(scales->dtype()), to_string(scales->shape())));
  }
  const std::string layer = name.substr(0, name.rfind('.') + 1);
  weight.input_scale =
      first_of(all, {layer + "input_scale", layer + "activation_scale", layer + "qscale_act"});
  if (weight.input_scale && weight.input_scale->size() != 1) weight.input_scale.reset();
  return weight;
}

void check_finite(const Weight& weight) {
  for (const Tensor& scales :
       {weight.scales.value_or(Tensor()), weight.input_scale.value_or(Tensor())}) {
    for (int64_t i = 0; i < scales.size(); ++i) {
      if (std::isfinite(scales.value(i))) continue;
      throw Error(fmt::format("the checkpoint's weight '{}' has a scale of {}",
                              shortened(weight.name, 200), scales.value(i)));
    }
  }
}

}  // namespace

double Weight::scale_at(int64_t row, int64_t column) const {
  return scales ? scales->value(row / block[0] * scales->shape()[1] + column / block[1]) : 1;
}

Tensor Weight::dequantized(int64_t rows, int64_t columns) const {
  Tensor real(Dtype::f32, {rows, columns});
  fast::parallel_for(rows, [&](int64_t i) {
    for (int64_t j = 0; j < columns; ++j) {
      real.set_value(i * columns + j, values.value(i * values.shape()[1] + j) * scale_at(i, j));
    }
  });
  return real;
}

Checkpoint::Checkpoint(const std::filesystem::path& path) {
  const ModelFiles files = find_model_files(path);
  Tensors all;
  std::map<std::string, Names> unused;  // by obstacle
  for (const auto& shard : files.shards) {
    const Tensor file = map_file(shard);
    Safetensors contents = naming_errors(
        shard, [&] { return parse_safetensors(file, kMostCheckpointHeaderBytes, Alignment::any); });
    all.merge(contents.tensors);
    for (const auto& [name, type] : contents.foreign) {
      if (!names_a_weight(name) || type == "BOOL") continue;
      unused["of type " + shortened(type, 20)].push_back(name);
    }
  }
  std::string trouble;
  Names guessed;
  for (const auto& [name, tensor] : all) {
    if (!names_a_weight(name) || tensor.shape().size() < 2 || tensor.size() == 0 ||
        tensor.dtype() == Dtype::e8m0 || tensor.dtype() == Dtype::int64) {
      continue;
    }
    if (const std::string why = obstacle(name, all); !why.empty()) {
      unused[why].push_back(name);
      continue;
    }
    try {
      weights_.push_back(weight_of(name, all, files.blocks));
      if (block_is_guessed(weights_.back(), files.blocks)) guessed.push_back(name);
    } catch (const Error& error) {
      if (trouble.empty()) trouble = error.what();
      unused["without scales that fit them in this file"].push_back(name);
    }
  }
  // In one shard of several, a few weights may be parted from their scales.
  const bool excused = !files.whole && std::ranges::any_of(weights_, [](const Weight& one) {
    return one.scales.has_value();
  });
  if (!trouble.empty() && !excused) throw Error(fmt::format("{}: {}", path.string(), trouble));
  for (const auto& [why, names] : unused) {
    warnings_.push_back(fmt::format("weights that are {} are not used ({} in all): {}", why,
                                    names.size(), list_of_modules(names)));
  }
  if (std::ranges::all_of(weights_, is_router)) {
    warnings_.insert(warnings_.begin(),
                     fmt::format("{} holds no weight matrix that fp8check can use{}", path.string(),
                                 weights_.empty() ? "" : " but a router's"));
    throw Error(fmt::to_string(fmt::join(warnings_, "; ")));
  }
  if (!guessed.empty()) {
    warnings_.push_back(
        "no config.json gives the block under each scale of these weights, so it is guessed from "
        "the scales' shape: " +
        list_of_modules(guessed));
  }
  for (std::string& warning : warnings_) warning.insert(0, path.string() + ": ");
}

std::vector<Weight> Checkpoint::varied(size_t count) const {
  std::map<Shape, int> seen;
  std::multimap<std::pair<bool, int>, const Weight*> ranked;  // 8-bit weights first
  for (const Weight& weight : weights_) {
    ranked.emplace(std::pair(!weight.scales, seen[weight.values.shape()]++), &weight);
  }
  std::vector<Weight> chosen;
  for (const auto& entry : ranked) {
    if (chosen.size() < count) chosen.push_back(*entry.second);
  }
  std::ranges::for_each(chosen, check_finite);
  return chosen;
}

Names checkpoint_warnings(const Request& request) {
  if (request.checkpoint.empty()) return {};
  const Checkpoint checkpoint(request.checkpoint);
  Names warnings = checkpoint.warnings();
  const Case contract = contract_of(request);
  if (!find_operation(contract.kernel).is_matrix_product()) return warnings;
  const Dtype stored = checkpoint.varied(1).at(0).values.dtype();
  const Dtype used = dtype_key(contract, "b_dtype");
  if (stored != used && (stored != Dtype::e4m3fn || used != Dtype::e4m3fnuz)) {
    warnings.push_back(fmt::format(
        "{}: its {} weights are converted to this contract's {}{}", request.checkpoint.string(),
        name_of(stored), name_of(used),
        stored == Dtype::int8 ? "; --kernel a8w8 --set a_dtype=int8 takes int8 as stored" : ""));
  }
  return warnings;
}

}  // namespace fp8check
