#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "numerics/names.h"

namespace fp8check {

struct Weight {
  std::string name;
  Tensor values;                        // [N, K]
  std::optional<Tensor> scales;         // 2-D, for 8-bit values: each multiplies one block
  Shape block;                          // its rows and columns; those at the edges may be partial
  std::optional<Tensor> input_scale{};  // one value, if activations have a static scale

  [[nodiscard]] double scale_at(int64_t row, int64_t column) const;

  // The first rows and columns, with their scales applied, as f32.
  [[nodiscard]] Tensor dequantized(int64_t rows, int64_t columns) const;
};

// The weight matrices of a safetensors file or model folder: see docs/cases.md#checkpoints. Only
// the files' headers are read until a weight is used.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path);  // throws Error

  // Up to `count` of them: the first of each shape, then the second of each, and so on. Throws
  // Error if one has a scale that is not finite.
  [[nodiscard]] std::vector<Weight> varied(size_t count) const;

  // Which weights cannot be used and why, and what was guessed of the others.
  [[nodiscard]] const Names& warnings() const { return warnings_; }

 private:
  std::vector<Weight> weights_;
  Names warnings_;
};

// Those of the request's checkpoint, if it has one, and one more if its contract cannot hold the
// weights' own type. Throws Error.
Names checkpoint_warnings(const Request& request);

}  // namespace fp8check
