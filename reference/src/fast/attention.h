#pragma once

#include <functional>

#include "attention/bound.h"

namespace fp8check::fast {

// Rows of one KV head that have the same query, scale and keys, and so the same estimate.
struct EstimatedRows {
  std::span<const int64_t> rows;  // their positions in [B, Sq, Hq]
  RowEstimate estimate;
};

// Some rows, by their positions in [B, Sq, Hq]. An empty one stands for all.
using RowSet = std::vector<bool>;

// Estimates the rows, and hands them over in groups, from several threads. Each thread holds the
// logits of a few rows at a time, so memory grows with the keys and never with their square.
void estimate(const Attention& attention,
              const std::function<void(std::span<const EstimatedRows>)>& visit,
              const RowSet& rows = {});

}  // namespace fp8check::fast
