// Judging attention by the bounds of docs/bounds.md#attention. `out` is [B, Sq, Hq, V's head size].
#pragma once

#include "attention/bound.h"
#include "fast/attention.h"
#include "judge/comparison.h"
#include "ops/attention/operation.h"

namespace fp8check {

constexpr const char* kWiderWeights = "wider than e4m3";  // in Verdict::weights

using fast::RowSet;

// By the contract's own p_scale.
Verdict judge_attention(const Attention& attention, const Tensor& out, const LogitUnits& units,
                        const RowSet& rows = {});

// For p_scale=any. Tries the bound for each kind of p_scale, the tightest first. If the output
// rules out some kinds, Verdict::recipes names the others, so that a run can be held to one of
// them.
Verdict judge_any_p_scale(const Attention& attention, const Tensor& out, const LogitUnits& units,
                          const RowSet& rows = {});

// Whichever of those two the contract asks for.
inline Verdict judge_by_bound(const Attention& attention, const Tensor& out,
                              const LogitUnits& units, const RowSet& rows = {}) {
  const auto judge = attention.contract.any_p_scale ? judge_any_p_scale : judge_attention;
  return judge(attention, out, units, rows);
}

// Names the kind of unit that multiplied q and k, and fails the verdict if another is demanded.
void report_unit(const LogitUnits& units, bool is_wide, Verdict& verdict);

// The same, from what the bounds of a few rows say. The unit may be left undetermined.
void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict);

}  // namespace fp8check
