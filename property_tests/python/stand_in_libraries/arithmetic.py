"""What the stand-ins for aiter, vLLM and SGLang share.

They behave as those libraries' sources say, on the CPU. Each has a fault while the current folder
holds a file named `fault`.
"""

from pathlib import Path

import torch

torch.set_num_threads(1)  # its threads spin while they wait, and these tensors are small


def is_faulty():
    return Path("fault").exists()


def block_products(a, b, a_scale, b_scale):
    """One for each 128 of K, in f32."""
    b_scale = b_scale.repeat_interleave(128, dim=0)[: len(b)]
    pairs = zip(a.split(128, dim=1), b.split(128, dim=1), strict=True)
    return [
        (x.double() @ w.double().T).float() * (a_scale[:, i, None] * b_scale[:, i])
        for i, (x, w) in enumerate(pairs)
    ]


def row_products(a, b, a_scale, b_scale, slices=1):
    """One for each slice of K, in f32."""
    pairs = zip(a.tensor_split(slices, dim=-1), b.tensor_split(slices, dim=-1), strict=True)
    return [(x.double() @ w.double().mT).float() * a_scale * b_scale.mT for x, w in pairs]


def in_slices(terms, slices):
    each = -(-len(terms) // slices)
    return [sum(terms[first : first + each]) for first in range(0, len(terms), each)]


def nearest(values, dtype):
    return values.to(dtype)


def high_half(values, dtype):
    assert dtype == torch.bfloat16
    return (values.contiguous().view(torch.int32) & -0x10000).view(torch.float32).to(dtype)


def added_atomically(terms, dtype, convert=nearest):
    """In another order at each call."""
    return sum(convert(terms[i], dtype) for i in torch.randperm(len(terms)))


def quantized(x, group, dtype, scale_of, floor=0.0, factor_of=None, nan=torch.nan):
    """`scale_of` and `factor_of` take amax, which ignores NaN, and the largest code."""
    largest = torch.tensor(torch.finfo(dtype).max)
    groups = x.float().unflatten(-1, (-1, group))
    amax = groups.abs().nan_to_num(0, torch.inf).amax(-1, keepdim=True).clamp(min=floor)
    scale = scale_of(amax, largest)
    scaled = groups * (factor_of(amax, largest) if factor_of else 1 / scale)
    codes = torch.where(scaled.isnan(), nan, scaled.clamp(-largest, largest))
    return codes.flatten(-2).to(dtype), scale.squeeze(-1)


def by_division(amax, largest):
    return amax / largest


def by_reciprocal(amax, largest):
    return amax * (1 / largest)


def expert_inputs(codes, scales, w1, w1_scale, topk_ids):
    """Each expert in use, its tokens, their places among the top k, and the f32 gate and up."""
    for expert in topk_ids.unique().tolist():
        tokens, places = (topk_ids == expert).nonzero(as_tuple=True)
        rows = codes.view(torch.uint8)[tokens].view(codes.dtype)
        halves = sum(block_products(rows, w1[expert], scales[tokens], w1_scale[expert]))
        yield expert, tokens, places, halves
