// The quantizer inside a kernel that takes its activations unquantized: its faults, and data that
// shows them.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "numerics/random.h"
#include "quant/quantize.h"

namespace fp8check {

// The steps that are not set follow the recipe.
struct ActivationFault {
  std::string kind, how;
  std::function<Scaling(const Quantizer&, Amax)> scaling{};
  std::function<uint32_t(const Quantizer&, float scaled)> cast{};
  bool misses_last = false;  // of the elements of each row of a block, in its amax
};

// `fixed`: whether the scale is static.
std::vector<ActivationFault> activation_faults(Dtype x_dtype, bool fixed);

Operand quantize_with(const ActivationFault& fault, const Tensor& x, const Quantizer& quantizer,
                      const Blocks& blocks, std::optional<float> fixed = {});

// Values that lie on or beside a tie of the codes, once they are divided by kTieScale. The element
// at `anchor` in each `group` of a row makes that the scale. Its reciprocal is far from an f32.
constexpr double kTieScale = 0.875;
Tensor tied_activations(Dtype dtype, const Quantizer& quantizer, const Shape& shape, int64_t group,
                        int64_t anchor, Random random);

}  // namespace fp8check
