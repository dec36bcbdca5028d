// The tensors and keys of an `attention` or `paged-attention` call.
#pragma once

#include <cstdlib>

#include "arch/tile.h"
#include "kernels/cache.h"

namespace fp8check::device {

constexpr float kLog2E = 1.44269504F;

struct AttentionCall {
  enum Causal : uint8_t { sees_all, bottom_right, top_left };

  PagedCodes q, out, k, v;  // a plain tensor is one block for each sequence
  HeadScales q_scale, k_scale, v_scale;
  Integers q_lens, k_lens, k_starts, block_table;
  Causal causal;
  int64_t window;

  bool dequantizes;
  Operands logit_operands{}, value_operands{};  // the formats that are multiplied
  float q_factor = 1, k_factor = 1;             // applied before the product, and rounded
  float dot_factor;                             // applied after it
  float to_base_2 = kLog2E;
  Format scores;
  float p_scale;  // 0: a row's largest weight in each tile goes to the largest code

  explicit AttentionCall(const Call& call)
      : q(call, "q", "bshd"),
        out(call, "out", "bshd"),
        k(call.has("k") ? PagedCodes(call, "k", "bshd") : PagedCodes::cache(call, "k_cache", true)),
        v(call.has("v") ? PagedCodes(call, "v", "bshd")
                        : PagedCodes::cache(call, "v_cache", false)),
        q_scale(call, "q_scale", q.heads),
        k_scale(call, "k_scale", k.heads),
        v_scale(call, "v_scale", k.heads),
        q_lens(call, "q_lens", q.page),
        k_lens(call, "k_lens", k.page),
        k_starts(call, "k_starts", 0),
        block_table(call, "block_table", 0),
        causal(static_cast<Causal>(call.choice("causal", {"false", "true", "top-left"}))),
        window(static_cast<int64_t>(number(call, "window"))),
        dequantizes(call.key("dequantize") != "none"),
        dot_factor(static_cast<float>(number(call, "softmax_scale"))),
        scores(format_named(call.key("score_dtype"))),
        p_scale(static_cast<float>(number(call, "p_scale"))) {
    require(k.heads > 0 && q.heads % k.heads == 0 && k.size == q.size && v.size == q.size,
            "heads that divide, all of one size");
    const Format query = dequantizes ? format_named(call.key("dequantize")) : q.format;
    logit_operands = {query, is_fp8(query) ? k.format : query};
    if (call.key("p_dtype") == "e4m3") {
      value_operands = {is_fnuz(v.format) ? Format::e4m3fnuz : Format::e4m3fn, v.format};
    } else {
      value_operands.a = value_operands.b = format_named(call.key("p_dtype"));
      if (p_scale == 0) p_scale = 1;
    }
    if (dequantizes && value_operands.b != query) unsupported("p_dtype must be that of dequantize");

    const int prescale = call.choice("prescale", {"none", "q", "qk"});
    if (prescale == 1) {
      q_factor = dot_factor * kLog2E;
      to_base_2 = 1;
    } else if (prescale == 2) {
      q_factor = k_factor = static_cast<float>(std::sqrt(number(call, "softmax_scale")));
    }
    if (prescale != 0) dot_factor = 1;
  }

 private:
  // 0 for a name.
  static double number(const Call& call, std::string_view key) {
    return std::strtod(call.key(key).c_str(), nullptr);
  }
};

}  // namespace fp8check::device
