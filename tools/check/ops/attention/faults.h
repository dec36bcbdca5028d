// An attention kernel on the CPU, with switches for legal schedules and for faults. It shares no
// arithmetic or masking with the model, but for the casts and a narrow unit's sums. The self-test
// runs its faults, and diagnosis tries them.
#pragma once

#include "faults/model.h"
#include "ops/attention/operation.h"

namespace fp8check {

// A way to keep the contract.
struct FlashSchedule {
  int64_t tile = 64;  // 0: none
  bool descending = false;
  int64_t splits = 1;
  uint64_t uneven = 0;        // if not 0, a seed for each head's own cuts between its splits
  bool whole_tiles = false;   // each split but the last is a whole number of tiles
  float lazy = 0;             // the maximum is kept until it is passed by this, in powers of two
  bool natural = false;       // exp, and not exp2
  bool approximate = false;   // exponentials are 2 ULPs off
  bool polynomial = false;    // or 10^-4 off, for weights
  bool fused = false;         // the scale and a p_scale go into the exponent, with one FMA
  bool scales_first = false;  // q and k are scaled in f32 before they are multiplied
  bool narrow = false;        // FP8 products go through a 13-bit unit
  bool totals_casts = false;  // the denominator sums the cast weights
  bool normalizes = false;    // 16-bit weights are divided by their sum first; needs no tiles
  bool merges_logs = false;   // each split gives an output and the logarithm of its sum
};

// A way to break it. faults.cpp says what each one is called.
struct FlashHooks {
  enum class What : uint8_t {
    none,
    // Of the operand `of`: 'q', 'k', 'v', 'p' for the weights, or one of Point's sets.
    flushes_subnormals,
    decodes_as_normal,
    swaps_fnuz,
    swaps_neighbours,  // columns `amount` and `amount` + 1
    // The value that `of` names is rounded to `format`; see Point.
    rounds,
    // Of the weights 'p', the output 'o', or Point::unscaled.
    truncates,
    moves_tie,  // weights just under the tie `amount`, or just over -`amount`, go to its other side
    clamps_output,  // at `amount`
    // Of the keys that a row sees.
    moves_mask,    // by `amount` keys
    moves_window,  // likewise
    drops_key,     // number `amount`
    drops_last_tile,
    drops_last_columns,  // of q.k, past a multiple of `amount`
    drops_split_remainder,
    overlaps_splits,
    sees_zeros_past_the_end,
    multiplies_padding,
    hides_by_finite_logit,  // of `amount`
    heads_by_modulo,
    // Of the softmax.
    starts_maximum_at,  // a natural logit of `amount`
    keeps_stale_maximum,
    normalizes_first,
    coarse_exponential,    // a relative error of `amount`
    skips_rescale,         // of Point::sums, Point::total or Point::partials
    skips_small_rescales,  // over `amount`
    flushes_rescale,       // under 2^-`amount`
    skips_low_tiles,       // whose weights are all under 2^-`amount`
    p_scale_times_peak,
    never_promotes,
    pads_total,  // by `amount`
    divides_by_zero,
    subtracts_infinities
  };
  // The values that `of` can name, besides the operands.
  enum Point : char {
    caches = 1,  // k and v
    operands,    // q, k and v
    dot,
    logit,
    exponent,
    log2e,
    factor,
    rescale,
    products,
    sums,
    total,
    partials,
    log_total,
    divisor,
    inverse,
    unscaled  // the output before a late v_scale
  };

  What what = What::none;
  char of = 0;
  Dtype format = Dtype::bf16;
  double amount = 0;
};

struct FlashKernel {
  FlashSchedule schedule{};
  FlashHooks hooks{};
  std::function<void(Attention&)> misread{};  // what it takes its inputs and contract for
  int64_t least_keys = 0;  // a row that sees fewer is not written, and keeps the buffer's poison

  // The codes of some rows, end to end. Each is given by its position in [B, Sq, Hq].
  [[nodiscard]] std::vector<uint32_t> rows(Attention attention,
                                           std::span<const int64_t> positions) const;

  // `out` is [B, Sq, Hq, V's head size].
  void run(const Attention& attention, Tensor& out) const;
  void run(Case& filled) const { run(read_attention(filled), filled.tensors.at("out")); }
};

// The NaN that the checker's buffers hold before a call. No arithmetic gives these bits.
uint32_t unwritten_code(Dtype out);

// For FlashKernel::misread: the kernel has this p_scale, whatever the contract says.
std::function<void(Attention&)> with_p_scale_of(double p_scale, bool per_tile);

// What a fault needs of the kernel's schedule. Its results depend on the tiles or on the splits, if
// it needs those.
constexpr Needs kTiles = own_need(0), kSplits = own_need(1), kNoTiles = own_need(2);
constexpr Needs kAscending = own_need(3), kExp2 = own_need(4);
// One query has no mask to speak of, and the first row, head or sequence hides some faults.
constexpr Needs kWholeSequence = own_need(5);

// With `paged`, those of a block table too.
const Faults<FlashKernel>& attention_faults(bool paged);

// A right kernel for this request, with a random schedule. Some of its rows may have another.
CpuKernel right_attention_for(const Request& request, Random random);

// The schedules that a diagnosis tries a fault with.
std::vector<FlashSchedule> schedules_for(const FaultInfo& fault);

void diagnose_attention(const Case& failed, Verdict& verdict);

}  // namespace fp8check
