// The kinds of fault that a verdict can name. faults/advice.cpp says what each means.
#pragma once

#include <cstdint>
#include <string>

// Each one's public name is its own, with '-' for '_'.
// clang-format off
#define FP8CHECK_FAULT_KINDS \
  activation_wrong, all_zero, amax_wrong_set, bias_misplaced, c_ignored, cache_layout, \
  carry_lost, coarse_exp, codes_misplaced, decode_as_normal, descale_wrong_slot, divisor_wrong, \
  double_round, e8m0_end_codes, e8m0_exponent_off, edge_misplaced, element_misplaced, \
  empty_sequence_nan, eps_misplaced, exp_overflow, expert_dropped, finite_maximum, flaky_tile, \
  floor_wrong, \
  flush_subnormal, fn_fnuz_swap, fnuz_negative_zero, halves_misplaced, head_map, index_wrap_32, \
  k_tail_dropped, key_dropped, mask_edge, mean_subtracted, nan_dropped, nan_lost, nan_miscast, \
  narrow_accumulator, narrow_intermediate, narrow_logits, narrow_scale, narrow_sum, \
  narrow_weights, no_promotion, no_saturate, not_truncated, operand_layout, operand_rounded, \
  other_recipe, other_unit, out_of_bounds, output_clamped, output_unwritten, p_saturate, \
  p_underflow, padding_consumed, page_lookup, range_wrong, reciprocal_multiply, rescale_skipped, \
  residual_ignored, routing_weight, scale_ignored, scale_inverted, scale_layout, \
  scale_off_by_ulp, scale_pack_spill, scale_per_tile, scale_precision, scale_rounded_late, \
  scale_sanitized, scale_wrong_slot, silent_fallback, skip_intermediate_round, \
  splitk_narrow_partials, splitk_overlap, splitk_scale_restart, stale_accumulator, \
  stride_ignored, sum_epsilon, sum_wrong_set, tail_scale, ties_away, ties_toward_zero, ties_up, \
  truncation, unguarded_amax, weight_misplaced, wrong_expert, zero_sign_lost
// clang-format on

namespace fp8check {

enum class FaultKind : uint8_t { FP8CHECK_FAULT_KINDS };

const std::string& name_of(FaultKind kind);

// Throws Error.
FaultKind parse_fault_kind(const std::string& name);

}  // namespace fp8check
