"""One sequence of attention over FP8 pages, for stand-ins of the libraries that pack their queries."""

import torch


def gathered(cache, pages, length):
    """From [blocks,Page,Hkv,D]."""
    return cache.float()[pages].flatten(0, 1)[:length]


def attend(q, k, v, softmax_scale, causal, window, cast):
    """`cast` rounds the softmax weights. A row that sees no key is NaN."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (causal & (behind < 0)) | ((window > 0) & (behind.abs() >= window))
    x = torch.einsum("ihd,jhd->hij", q.double(), k) * softmax_scale
    x = torch.nn.functional.pad(x.masked_fill(hidden, -torch.inf), (0, 1), value=-1e300)
    p = (x - x.amax(-1, keepdim=True)).exp()[..., :-1]
    out = cast(p.float()).double() @ v.transpose(0, 1) / p.sum(-1, keepdim=True)
    return out.transpose(0, 1).float()
