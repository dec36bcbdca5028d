"""Each step is stored in x's type, and the quantizer is left to choose its kind of scale."""

import torch
from arithmetic import block_products, expert_inputs

from ..quantization.utils.fp8_utils import per_token_group_quant_fp8


def fused_experts(x, w1, w2, topk_weights, topk_ids, apply_router_weight_on_input, quant_config):
    assert not apply_router_weight_on_input
    w1_scale, w2_scale = quant_config
    codes, scales = per_token_group_quant_fp8(x, 128)
    terms = x.new_zeros(topk_ids.shape[1], *x.shape)
    for expert, tokens, places, halves in expert_inputs(codes, scales, w1, w1_scale, topk_ids):
        gate, up = halves.to(x.dtype).chunk(2, dim=1)
        inner, inner_scales = per_token_group_quant_fp8(torch.nn.functional.silu(gate) * up, 128)
        result = sum(block_products(inner, w2[expert], inner_scales, w2_scale[expert]))
        terms[places, tokens] = (result * topk_weights[tokens, places, None]).to(x.dtype)
    return terms.float().sum(0).to(x.dtype)
