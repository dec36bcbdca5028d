#pragma once

#include <functional>

#include "attention/bound.h"

namespace fp8check::fast {

struct EstimatedRow {
  int64_t row;  // its position in [B, Sq, Hq]
  RowEstimate estimate;
};

// Estimates every row, and hands them over in groups, from several threads. Each thread holds the
// logits of a few rows at a time, so memory grows with the keys and never with their square.
void estimate(const Attention& attention,
              const std::function<void(std::span<const EstimatedRow>)>& visit);

}  // namespace fp8check::fast
