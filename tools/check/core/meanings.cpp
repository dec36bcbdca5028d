#include "core/meanings.h"

#include <fmt/format.h>

#include <vector>

namespace fp8check {
namespace {

struct Meaning {
  std::string_view name, text;
  std::string_view kernels{};  // in which it replaces the name's usual meaning, which comes first
};

std::string_view look_up(const std::vector<Meaning>& all, std::string_view kernel,
                         std::string_view name) {
  std::string_view text;
  for (const Meaning& one : all) {
    if (one.name != name) continue;
    const bool is_named =
        fmt::format(" {} ", one.kernels).find(fmt::format(" {} ", kernel)) != std::string::npos;
    if (one.kernels.empty() || is_named) text = one.text;
  }
  return text;
}

}  // namespace

std::string_view meaning_of_dimension(std::string_view kernel, std::string_view name) {
  static const std::vector<Meaning> all{
      {"B", "batch"},
      {"B", "sequences", "attention paged-attention paged-store"},
      {"M", "rows, or tokens"},
      {"N", "columns of the output"},
      {"K", "length of each dot product"},
      {"K", "columns", "convert quant-tensor quant-token quant-group quant-block quant-mx rmsnorm"},
      {"H", "hidden size"},
      {"I", "intermediate size"},
      {"E", "experts"},
      {"topk", "experts for each token"},
      {"S", "new tokens in each sequence"},
      {"Sq", "queries in each sequence"},
      {"Sk", "keys in each sequence"},
      {"Hq", "query heads"},
      {"Hkv", "KV heads"},
      {"D", "head size"},
      {"Page", "tokens in each page"},
  };
  return look_up(all, kernel, name);
}

std::string_view meaning_of_tensor(std::string_view kernel, std::string_view name) {
  static const std::vector<Meaning> all{
      {"a", "The left operand, or activations."},
      {"b", "The right operand, or weights. The product is a * b^T."},
      {"c", "What the accumulator starts from."},
      {"a_scale", "The scales that a is multiplied by."},
      {"b_scale", "The scales that b is multiplied by."},
      {"bias", "It is added to each row of the result."},
      {"result_scale", "The scale of an FP8 output."},
      {"x", "The input."},
      {"x", "Each row is the gate, and then up.", "silu-mul"},
      {"x", "The activations, which the kernel quantizes.", "linear moe"},
      {"scale", "The static scale that the values are divided by."},
      {"scale", "The weights' scales, in any shape.", "convert"},
      {"weight", "It multiplies each normalized row."},
      {"residual", "It is added to x before the norm."},
      {"w1", "Each expert's gate rows, and then its up rows."},
      {"w2", "Each expert's down projection."},
      {"w1_scale", "A scale for each 128x128 block of w1."},
      {"w2_scale", "A scale for each 128x128 block of w2."},
      {"topk_ids", "Each token's experts."},
      {"topk_weights", "Each token's routing weights."},
      {"q", "The queries."},
      {"k", "The keys."},
      {"v", "The values."},
      {"q_scale", "It multiplies q. Its shapes are those of k_scale, with Hq or Hkv heads."},
      {"k_scale",
       "It multiplies the FP8 keys. It may also be [1], [B] or [1,Hkv]. Cases mix [1] "
       "and [B,Hkv], unless the key scales chooses one shape."},
      {"v_scale", "It multiplies the FP8 values. Its shapes are those of k_scale."},
      {"q_lens", "Each sequence's number of queries."},
      {"k_lens", "Each sequence's number of keys."},
      {"k_lens", "One past each sequence's last position.", "paged-attention"},
      {"k_starts", "Each sequence's first position, after its left padding."},
      {"k_cache", "The paged keys."},
      {"v_cache", "The paged values."},
      {"block_table", "The block of the caches that holds each page."},
      {"slots", "Where each token goes: block * Page + position."},
      {"out", "The result."},
      {"out", "The quantized values: x is about out * out_scale.",
       "quant-tensor quant-token quant-group quant-block quant-mx"},
      {"out_scale", "The scales that out is to be multiplied by."},
      {"out_scale", "The scales, doubled.", "convert"},
      {"out_residual", "The sum of x and residual."},
      {"out_k_cache", "k_cache, with the new keys stored."},
      {"out_v_cache", "v_cache, with the new values stored."},
  };
  return look_up(all, kernel, name);
}

std::string_view meaning_of_key(std::string_view kernel, std::string_view name) {
  static const std::vector<Meaning> all{
      {"a_dtype", "The type of a."},
      {"b_dtype", "The type of b."},
      {"a_dtype", "The FP8 format that x is quantized to.", "linear"},
      {"q_dtype", "The type of q."},
      {"k_dtype", "The type of the attention keys."},
      {"v_dtype", "The type of the attention values."},
      {"x_dtype", "The type of x."},
      {"x_dtype", "The type of k and v.", "paged-store"},
      {"w_dtype", "The type of w1 and w2."},
      {"weight_dtype", "The type of weight."},
      {"cache_dtype", "The type of the caches."},
      {"out_dtype", "The type of out."},
      {"out_rounding", "How the f32 result is cast to out_dtype."},
      {"result_scale", "Whether an FP8 output has the input result_scale."},
      {"result_scaling", "Whether the result is multiplied or divided by result_scale."},
      {"saturate",
       "Whether a value that is too large for FP8 becomes the largest one, and not NaN or Inf."},
      {"b_layout", "How b is stored. preshuffle-16x16 is aiter's shuffle of the weights."},
      {"a_scale_layout", "How a_scale is stored."},
      {"b_scale_layout", "How b_scale is stored."},
      {"accumulate",
       "promoted: the tensor core's low-precision accumulator is added to an f32 one at least "
       "every 128 products. fast: the sum may stay in the tensor core."},
      {"partials", "The type in which split-K partial results may be stored and added."},
      {"partials",
       "The type in which the outputs of KV splits may be stored before they are merged.",
       "attention paged-attention"},
      {"splits",
       "The most split-K slices. With 16-bit partials, stating it tightens the error bound."},
      {"deterministic", "Whether every call must give the same bits."},
      {"bias", "Whether there is an input bias."},
      {"bias_add", "Whether the bias is added in f32, or to the rounded result."},
      {"f32_subnormals",
       "kept promises that no step flushes an f32 subnormal, so such outputs are judged too."},
      {"unit", "The matrix instruction that the kernel must use."},
      {"block", "The rows and columns of b that share a scale."},
      {"scale_dtype", "The type of the generated scales. e8m0 holds only powers of two."},
      {"a_block_rows", "The rows of a that share a scale."},
      {"batched", "Whether the generated cases have a batch."},
      {"a_scale_per", "What each value of a_scale covers."},
      {"b_scale_per", "What each value of b_scale covers."},
      {"scaled", "Whether the instruction applies e8m0 block scales."},
      {"with_scale",
       "Whether a conversion from e4m3fn to e4m3fnuz also takes scales, and doubles them."},
      {"recipe", "The library whose arithmetic the quantizer must follow."},
      {"out_scale_dtype", "The type of out_scale."},
      {"out_scale_layout", "How out_scale is stored."},
      {"static", "Whether the scale is an input, and is not computed from amax."},
      {"floor", "The least amax, or the least scale."},
      {"floor_on", "Whether the floor is under amax or under the scale."},
      {"fp8_max", "FP8_MAX: the value that amax is scaled to, and the limit of the clamp."},
      {"scale_by", "Whether the scale is amax / FP8_MAX, amax * (1 / FP8_MAX), or either."},
      {"cast_by",
       "What is cast to FP8: x / scale (divide), x * (1 / scale) (reciprocal), either of those, or "
       "x * (FP8_MAX / amax) (inverse)."},
      {"cast_by", "What is cast to FP8: x / scale, or x * (1 / scale).", "paged-store"},
      {"division_ulps", "By how many ULPs an approximate division may be off. Triton's needs 1."},
      {"clamp", "Whether values are clamped to FP8_MAX before the cast."},
      {"nan_amax", "What a NaN does to amax."},
      {"nan_code", "What a NaN is stored as."},
      {"inf_code", "What an infinite input is stored as."},
      {"power_of_two", "How the scale is rounded to a power of two."},
      {"inf_scale", "The power-of-two scale of a block that holds an Inf."},
      {"zero_scale", "What the kernel does with a scale of zero."},
      {"scale_precision", "Whether the scale stays in f32, or is rounded to the input's type."},
      {"flush", "Whether subnormal inputs and scales may count as zero."},
      {"partial_groups", "Whether a row may end in a partial group."},
      {"scale_ub", "An upper limit on amax."},
      {"group", "How many elements of a row share a scale."},
      {"group", "The size of a block that shares a scale.", "quant-block"},
      {"rounds",
       "Where the value is rounded to the type of x: after each step, after the last, or not "
       "before it is quantized."},
      {"quant", "Which quantizer follows, by what each of its scales covers."},
      {"quant", "How x is quantized. With none, only the weights are FP8.", "linear"},
      {"eps", "What is added to the mean square, under the root."},
      {"residual", "Whether a residual is added to x first."},
      {"residual_sum",
       "Whether the norm is of the f32 sum of x and the residual, or of the rounded sum."},
      {"sigmoid", "tanh allows a sigmoid that uses an approximate tanh instruction."},
      {"dequantize",
       "The type that the scaled operands are rounded to before they are multiplied."},
      {"weight_at",
       "Whether the routing weight goes on the second GEMM's output, or on the first's."},
      {"gate_up", "Whether the first GEMM's result is rounded to the type of x."},
      {"second_recipe", "The recipe of the quantizer between the two GEMMs."},
      {"result_rounds",
       "Whether an expert's result is rounded to the type of x after its routing weight (last), "
       "before it (first), both times (each), or not at all."},
      {"sum",
       "Whether a token's results are added in f32, or by atomic adds in the type of x. "
       "atomic-slices also allows split-K."},
      {"softmax_scale", "What q.k is multiplied by. auto is 1 / sqrt(D)."},
      {"causal", "true aligns the causal mask at the bottom right, and top-left as torch does."},
      {"window", "A query sees only keys that are less than this far from it. 0 means no window."},
      {"empty_rows", "What a row that sees no key must hold."},
      {"p_dtype", "The type that the softmax weights are cast to before they multiply v."},
      {"p_scale",
       "What the softmax weights are multiplied by before their cast. any allows per-tile, or any "
       "factor from 128 up."},
      {"prescale",
       "Whether softmax_scale is folded into q, or into q and k, which are then rounded again."},
      {"score_dtype", "The type that q.k is rounded to. A 16-bit one needs dequantize."},
      {"v_scale_at", "Whether v_scale is applied in f32, or to the rounded output."},
      {"schedule",
       "The tiles, KV splits and instructions whose bits are demanded, as in tile:32,splits:4."},
      {"scales", "What each of the generated scales covers."},
      {"q_lens", "Whether there is an input q_lens."},
      {"k_lens", "Whether there is an input k_lens."},
      {"k_starts", "Whether there is an input k_starts."},
      {"cache_layout", "The order of the caches' axes. classic is that of vLLM's paged attention."},
  };
  return look_up(all, kernel, name);
}

}  // namespace fp8check
