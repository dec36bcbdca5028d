#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "fp8check/tensor.h"

namespace fp8check {

struct Weight {
  std::string name;
  Tensor values;                 // [N, K]
  std::optional<Tensor> scales;  // 2-D and f32, for FP8 values: each covers an equal block

  // The block's extent along an axis. A partial last block is taken to be part of a power of two.
  [[nodiscard]] int64_t block(int axis) const;

  // The first rows and columns, with their scales applied, as f32.
  [[nodiscard]] Tensor dequantized(int64_t rows, int64_t columns) const;
};

// The weight matrices of a safetensors file or model folder, memory-mapped.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path);  // throws Error

  // Up to `count` of them: the first of each shape, then the second of each, and so on.
  [[nodiscard]] std::vector<Weight> varied(size_t count) const;

 private:
  std::vector<Weight> weights_;
};

}  // namespace fp8check
