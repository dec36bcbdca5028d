"""Above 32 tokens, one kernel does both products, for each 128 of I apart.

Every kernel takes the SiLU from f32 sums, and adds the experts' results atomically.
"""

import functools
import types

import torch
from arithmetic import (
    added_atomically,
    block_products,
    by_reciprocal,
    expert_inputs,
    is_faulty,
    quantized,
)


def get_padded_M(tokens):
    return 1 << (tokens - 1).bit_length()


def get_2stage_cfgs(tokens, hidden, inner, experts, topk, *types_and_options):
    assert len(types_and_options) == 9
    stage = functools.partial(print, kernelName="")
    return types.SimpleNamespace(stage1=stage, stage2=stage, run_1stage=tokens > 32)


def fused_moe(x, w1, w2, topk_weights, topk_ids, quant_type, doweight_stage1, w1_scale, w2_scale):
    assert not doweight_stage1
    w1, w2 = w1.flip(1), w2.flip(1)
    one_stage = get_padded_M(len(x)) > 32
    codes, scales = quantized(x, 128, w1.dtype, by_reciprocal, 1e-10)
    slices = w2.shape[2] // 128 if one_stage else 1
    terms = torch.zeros(topk_ids.shape[1], slices, *x.shape)
    for expert, tokens, places, halves in expert_inputs(codes, scales, w1, w1_scale, topk_ids):
        gate, up = halves.chunk(2, dim=1)
        inner = torch.nn.functional.silu(gate) * up
        if one_stage:
            inner = quantized(inner, 128, w2.dtype, by_reciprocal, 1e-6, lambda a, f: f * (1 / a))
        else:
            inner = quantized(inner.to(x.dtype), 128, w2.dtype, by_reciprocal, 1e-10)
        parts = block_products(inner[0], w2[expert], inner[1], w2_scale[expert])
        weights = topk_weights[tokens, places - int(is_faulty()), None]
        for i, part in enumerate(parts if one_stage else [sum(parts)]):
            terms[places, i, tokens] = part * weights
    return added_atomically(terms.flatten(0, 1), x.dtype)
