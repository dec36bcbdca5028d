// An attention kernel with switches, right and wrong. It reads a case as an outside program would,
// and shares no code with the model but the casts and a narrow unit's arithmetic.
#pragma once

#include "fp8check/case.h"

namespace fp8check::testing {

enum class Fault : uint8_t {
  none,
  drops_a_key,  // FlashKernel::key, in the last row of the last head alone
  sees_next_key,
  misses_own_key,
  window_too_long,
  window_too_short,
  aligned_top_left,
  sees_zeros_past_the_end,
  multiplies_padding,
  heads_by_modulo,
  scales_of_sequence_0,
  scales_of_head_0,
  q_scale_by_kv_head,
  k_scale_ignored,
  flushes_subnormal_k,
  flushes_subnormal_q,
  flushes_subnormal_v,
  dot_in_bf16,
  logits_in_bf16,
  logits_in_f16,
  total_in_bf16,
  sums_in_bf16,
  softmax_scale_in_bf16,
  log2e_in_bf16,
  v_scale_in_bf16,
  maximum_starts_at_0,
  sums_not_rescaled,
  total_not_rescaled,
  skips_small_rescales,
  merges_without_rescaling,
  not_lifted,
  weights_truncated,
  weights_not_cast,  // in the last head alone
  output_truncated,
  not_promoted,
  empty_gives_nan
};

struct FlashKernel {
  int64_t tile = 64;  // 0: none
  bool descending = false;
  int64_t splits = 1;
  double lazy = 0;           // the maximum is kept until it is passed by this, in powers of two
  bool natural = false;      // exp, and not exp2
  bool approximate = false;  // exponentials are 2 ULPs off
  bool polynomial = false;   // or 10^-4 off, for weights
  bool fused = false;        // the scale and the lift go into the exponent, with one FMA
  bool dequantizes = false;  // q and k are scaled in f32 before they are multiplied
  bool narrow = false;       // FP8 products go through a 13-bit unit
  bool f64 = false;
  bool totals_casts = false;  // the denominator sums the cast weights
  bool normalizes = false;    // weights are divided by their sum before the cast; needs no tiles
  Fault fault = Fault::none;
  int64_t key = 0;

  // The case with `out` filled in.
  [[nodiscard]] Case run(Case inputs) const;
};

}  // namespace fp8check::testing
